"""Sharing the user's model and the process's global settings among threads."""

import os
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Set
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import Any

from .errors import FastlinError
from .undo import Undo

#: Process-wide resources to `claim`: the global random generators, and `torch.backends`.
GENERATORS, BACKEND_FLAGS = {"generators"}, {"flags"}
#: Seconds that a thread waits for the generators. Their holder is reading the user's data, which
#: may be waiting for this very thread. Going ahead can at worst spoil a replay, which is checked.
_PATIENCE = 5.0
#: Seconds that a thread may wait for one batch before others borrow its model; and before those
#: that want a claim which cannot be lent give up.
_LENT_AFTER, _STUCK_AFTER = 0.5, 10.0

#: Makes a change, and appends to its argument whatever takes that back.
Setting = Callable[[Undo], object]
_THREAD, _GRANTED = attrgetter("thread"), attrgetter("granted")


@dataclass(eq=False, slots=True)
class _Claim:
    thread: int
    resources: Set[Hashable]
    shared: bool
    patience: float | None
    lendable: bool
    granted: bool = False
    #: When its thread began to wait for the user's data, if it is waiting.
    idle_since: float | None = None
    #: Whether it has ever been lent. If so, it is lent again without delay.
    was_lent: bool = False
    #: What `while_claimed` has set, and how to undo each.
    settings: list[tuple[Setting, Undo]] = field(default_factory=list)

    def conflicts(self, other: "_Claim") -> bool:
        if self.thread == other.thread or (self.shared and other.shared):
            return False
        return not self.resources.isdisjoint(other.resources)


_claims: list[_Claim] = []
# The lock is entered directly: Ctrl-C can interrupt a Condition's `with`, and leave it locked.
_changed = threading.Condition(_lock := threading.RLock())


def _is_next(mine: _Claim) -> bool:
    """Claims are granted in order, except that no thread waits for a thread that waits for it.

    The other thread then stands still until this claim has ended, as for a nested call.
    """
    held = [claim for claim in _claims if claim.granted and claim.thread == mine.thread]
    waiting = (c for c in _claims if not c.granted and any(map(c.conflicts, held)))
    behind = {c.thread for c in waiting if c.patience in (None, mine.patience)}
    return not any(
        other.granted or at < _claims.index(mine)
        for at, other in enumerate(_claims)
        if other.conflicts(mine) and other.thread not in behind
    )


def _borrow(mine: _Claim) -> None:
    """End the claims in the way of `mine` whose thread is waiting for data, perhaps from this one.

    Their settings are undone, so the model is found as its owner left it.
    """
    for other in [c for c in _claims if c.idle_since is not None and c.conflicts(mine)]:
        lendable = [c for c in _claims if c.thread == other.thread and c.lendable]
        times = [c.idle_since for c in (other, *lendable)]
        if None in times or other not in _claims:  # the data itself is calling fastlin
            continue
        idle = time.monotonic() - max(filter(None, times))
        if other.lendable and (other.was_lent or idle > _LENT_AFTER):
            for lent in reversed(lendable):
                _claims.remove(lent)
                lent.granted, lent.was_lent = False, True
                for _, made in reversed(lent.settings):
                    made.__exit__()
            _changed.notify_all()
        elif idle > _STUCK_AFTER and mine.patience is None:
            raise FastlinError(
                f"Another thread's update or calibration of this posterior has waited {idle:.0f} "
                "seconds for a batch, perhaps from this thread. Call again when that has ended."
            )


def _acquire(mine: _Claim) -> None:
    with _lock:
        _claims.append(mine)
        if {*map(_THREAD, _claims)} != {mine.thread}:
            _changed.notify_all()
            began = time.monotonic()
            while mine.patience is None or time.monotonic() - began < mine.patience:
                _borrow(mine)
                if _is_next(mine):
                    break
                _changed.wait(min(_LENT_AFTER, _PATIENCE) / 2)
        mine.granted = True


@contextmanager
def claim(
    resources: Set[Hashable], *, shared: bool = False, lendable: bool = False
) -> Iterator[None]:
    """A fair, reentrant lock on all of `resources`. Threads may hold `shared` claims together.

    Others may take their turn with `lendable` resources while the holder is `waiting_for_data`.
    """
    patience = _PATIENCE if resources is GENERATORS else None
    mine = _Claim(threading.get_ident(), resources, shared, patience, lendable)
    try:
        _acquire(mine)
        yield
    finally:
        with _lock:
            if mine in _claims:
                _claims.remove(mine)
            if not all(map(_GRANTED, _claims)):
                _changed.notify_all()


def active_claims() -> list[_Claim]:
    """This thread's claims, the latest first, but for those of a call that is waiting for data."""
    thread = threading.get_ident()
    return [c for c in _claims[::-1] if c.thread == thread and c.idle_since is None]


def while_claimed(setting: Setting, undo: Undo) -> None:
    """Make `setting` until `undo` ends, except while this thread's latest claim is lent.

    The borrower's thread undoes it, so it must change nothing that is local to a thread.
    """
    undo.append((made := Undo()).__exit__)
    for held in active_claims():
        if held.lendable:
            held.settings.append((setting, made))
            undo.append(held.settings.pop)
            break
    setting(made)


@contextmanager
def waiting_for_data() -> Iterator[None]:
    """Run the user's own code, which may wait for another thread's call on the same model."""
    held = active_claims()[::-1]
    try:
        with _lock:
            for mine in held:
                mine.idle_since = time.monotonic()
            if any(mine.was_lent for mine in held):
                _changed.notify_all()
        yield
    finally:
        with _lock:
            for mine in held:
                mine.idle_since = None
        for mine in held:
            if not mine.granted:
                _acquire(mine)
                for setting, made in mine.settings:
                    setting(made)


def _forget_other_threads() -> None:
    """A forked child has only the thread that forked, so the others' claims would never end."""
    global _changed, _lock
    _changed = threading.Condition(_lock := threading.RLock())
    _claims[:] = [claim for claim in _claims if claim.thread == threading.get_ident()]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)


def reference_counted(setting: Setting) -> Setting:
    """For a process-wide `setting`: the first user makes it, and the last to leave undoes it."""
    made, users = Undo(), set[object]()

    def leave(me: object) -> None:
        with _lock:
            users.discard(me)
            if not users:
                made.__exit__()

    def join(undo: Undo) -> None:
        undo.append(partial(leave, me := object()))
        with _lock:
            users.add(me)
            if len(users) == 1:
                setting(made)

    return join


class Assigned:
    """A context in which `variable` has `value`, in this thread alone."""

    def __init__(self, variable: ContextVar[Any], value: object) -> None:
        self._variable, self._value = variable, value

    def __enter__(self) -> None:
        self._token = self._variable.set(self._value)

    def __exit__(self, *error: object) -> None:
        self._variable.reset(self._token)


#: A decorator for work that may run a checkpointed part of the model again, which must find
#: `torch.backends` as its forward pass did.
usual_backends = claim(BACKEND_FLAGS, shared=True)
