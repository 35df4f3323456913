"""Finding out whether all the ranks of a group are making a call, without a collective.

A collective that only some ranks enter would hang, or pair up with another of the script's. This
goes through the group's key-value store, and leaves the group as it was.
"""

import os
import time
from typing import Any

import torch.distributed as dist

#: Seconds that a rank waits for the others.
PATIENCE = 15.0
_ALL, _SOME = "all", "some"


def all_present(group: Any, call: str) -> bool:
    """Whether every rank of `group` comes to this `call` in time. All that come hear the same."""
    prefix = f"fastlin/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{call}"
    try:
        store = dist.PrefixStore(prefix, dist.distributed_c10d._get_process_group_store(group))
        return _verdict(store, dist.get_world_size(group)) == _ALL
    except RuntimeError:  # the rank that kept the store has gone
        return False


def _verdict(store: Any, size: int) -> str:
    """Join the first round that is still open. The first verdict that is written on it stands."""
    number = int(store.compare_set("closed", "", "0"))
    while store.check([f"verdict {number}"]):
        number += 1
    store.set("closed", str(number))
    key, verdict, end = f"verdict {number}", _SOME, time.monotonic() + PATIENCE
    try:
        if store.add(f"present {number}", 1) == size:
            verdict = _ALL
        pause = 0.001
        while verdict != _ALL and not store.check([key]) and time.monotonic() < end:
            time.sleep(pause := min(0.1, 2 * pause))
    finally:
        verdict = store.compare_set(key, "", verdict).decode()
    return verdict
