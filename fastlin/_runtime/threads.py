"""Sharing the user's model and the process's global settings among threads."""

import os
import threading
from collections.abc import Callable, Hashable, Iterator, Set
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

#: Process-wide resources to `claim`: the global random generators, and `torch.backends`.
GENERATORS, BACKEND_FLAGS = {"generators"}, {"flags"}
#: Seconds that a thread waits for the generators. Their holder is reading the user's data, which
#: may be waiting for this very thread. Going ahead can at worst spoil a replay, which is checked.
_PATIENCE = 5.0


@dataclass(eq=False, slots=True)
class _Claim:
    thread: int
    resources: Set[Hashable]
    shared: bool
    patience: float | None
    granted: bool = False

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


@contextmanager
def claim(resources: Set[Hashable], *, shared: bool = False) -> Iterator[None]:
    """A fair, reentrant lock on all of `resources`. Threads may hold `shared` claims together."""
    patience = _PATIENCE if resources is GENERATORS else None
    mine = _Claim(threading.get_ident(), resources, shared, patience)
    try:
        with _lock:
            _claims.append(mine)
            if {other.thread for other in _claims} != {mine.thread}:
                _changed.notify_all()
                _changed.wait_for(lambda: _is_next(mine), patience)
            mine.granted = True
        yield
    finally:
        with _lock:
            if mine in _claims:
                _claims.remove(mine)
            if [other for other in _claims if not other.granted]:
                _changed.notify_all()


def claimed() -> list[Set[Hashable]]:
    """The resources of this thread's claims, the latest first."""
    thread = threading.get_ident()
    return [claim.resources for claim in _claims[::-1] if claim.thread == thread]


def _forget_other_threads() -> None:
    """A forked child has only the thread that forked, so the others' claims would never end."""
    global _changed, _lock
    _changed = threading.Condition(_lock := threading.RLock())
    _claims[:] = [claim for claim in _claims if claim.thread == threading.get_ident()]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)


def reference_counted(
    setting: Callable[[], AbstractContextManager[object]],
) -> Callable[[], AbstractContextManager[None]]:
    """For a process-wide `setting`: the first user enters it, and the last to leave exits it."""
    stack, users = ExitStack(), set[object]()

    @contextmanager
    def counted() -> Iterator[None]:
        me = object()
        try:
            with _lock:
                users.add(me)
                if len(users) == 1:
                    stack.enter_context(setting())
            yield
        finally:
            with _lock:
                users.discard(me)
                if not users:
                    stack.close()

    return counted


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
