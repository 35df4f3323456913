"""Sharing the user's model and the process's global settings among threads."""

import os
import threading
from collections.abc import Callable, Hashable, Iterator, Set
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass

#: Process-wide resources to `claim`: the global random generators, and `torch.backends`.
GENERATORS, BACKEND_FLAGS = {"generators"}, {"flags"}
#: Seconds that a thread waits for the generators. Their holder is reading the user's data, which
#: may be waiting for this very thread. Going ahead can at worst spoil a replay, which is checked.
_PATIENCE = 5.0


@dataclass(eq=False)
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
    """Claims are granted in order, except that no thread waits for one that is waiting for it.

    That one must stand still until this claim has ended, as for a call nested in its own.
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
            _changed.notify_all()
            _changed.wait_for(lambda: _is_next(mine), patience)
            mine.granted = True
        yield
    finally:
        with _lock:
            _claims[:] = [other for other in _claims if other is not mine]
            _changed.notify_all()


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


#: A decorator for work that may run a checkpointed part of the model again, which must find
#: `torch.backends` as its forward pass did.
usual_backends = claim(BACKEND_FLAGS, shared=True)
