"""Sharing the user's model and the process's global settings among threads."""

import os
import threading
from collections.abc import Callable, Hashable, Iterator, Set
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass

#: Process-wide resources to `claim`. Whoever needs several takes them in this order.
GENERATORS, BACKEND_FLAGS, WARNING_FILTERS = {"generators"}, {"flags"}, {"warnings"}


@dataclass(eq=False)
class _Claim:
    thread: int
    resources: Set[Hashable]
    shared: bool
    granted: bool = False

    def conflicts(self, other: "_Claim") -> bool:
        if self.thread == other.thread or (self.shared and other.shared):
            return False
        return not self.resources.isdisjoint(other.resources)


_claims: list[_Claim] = []
_changed = threading.Condition()


def _is_next(mine: _Claim) -> bool:
    """Claims are granted in order, except that none waits for one that is waiting for it."""
    held = [claim for claim in _claims if claim.granted and claim.thread == mine.thread]
    return not any(
        other.granted or (at < _claims.index(mine) and not any(map(other.conflicts, held)))
        for at, other in enumerate(_claims)
        if other.conflicts(mine)
    )


@contextmanager
def claim(resources: Set[Hashable], *, shared: bool = False) -> Iterator[None]:
    """A fair, reentrant lock on all of `resources`. Threads may hold `shared` claims together."""
    mine = _Claim(threading.get_ident(), resources, shared)
    try:
        with _changed:
            _claims.append(mine)
            mine.granted = _changed.wait_for(lambda: _is_next(mine))
        yield
    finally:
        with _changed:
            _claims[:] = [other for other in _claims if other is not mine]
            _changed.notify_all()


def _forget_other_threads() -> None:
    """A forked child has only the thread that forked, so the others' claims would never end."""
    global _changed
    _changed = threading.Condition()
    _claims[:] = [claim for claim in _claims if claim.thread == threading.get_ident()]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)


def reference_counted(
    setting: Callable[[], AbstractContextManager[object]],
) -> Callable[[], AbstractContextManager[None]]:
    """For a process-wide `setting`: the first user enters it, and the last to leave exits it."""
    stack, users = ExitStack(), 0

    @contextmanager
    def counted() -> Iterator[None]:
        nonlocal users
        with _changed:
            if not users:
                stack.enter_context(setting())
            users += 1
        try:
            yield
        finally:
            with _changed:
                users -= 1
                if not users:
                    stack.close()

    return counted
