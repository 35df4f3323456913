"""Runs each job in its own process, so that its peak memory and any crash are its alone.

A job is a function that yields its results, which are pickled to the parent as they come.
"""

import contextlib
import multiprocessing
import os
import re
import signal
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

import torch

OK, FAILED, SKIPPED = "ok", "failed", "skipped"
OUT_OF_MEMORY, OUT_OF_TIME = "out of memory", "out of time"

Job = Callable[..., Iterator[Any]]


class Skip(Exception):
    """Raised by a job that cannot apply on this machine."""


@dataclass
class Outcome:
    """How a job ended, and what it yielded before that."""

    status: str
    reason: str = ""
    values: list[Any] = field(default_factory=list)


def describe_error(error: BaseException) -> str:
    """The first line of an error, without the folders of any file it names."""
    line = f"{type(error).__name__}: {error}".splitlines()[0]
    return re.sub(r"(?<![\w.])(?:/[^\s/'\"]+)+/", "", line)[:300]


def run_here(job: Job, args: tuple[Any, ...], keep: Callable[[Any], None]) -> tuple[str, str]:
    """Runs a job in this process, with `keep` given each value. Returns its status and reason."""
    warnings.filterwarnings("ignore", ".*torch.jit.script")  # raised inside torch.func.jvp
    warnings.filterwarnings("ignore", ".*barely reduced its residual")  # timed fits are short
    try:
        for value in job(*args):
            keep(value)
    except Skip as skip:
        return SKIPPED, str(skip)
    except Exception as error:
        full = isinstance(error, torch.OutOfMemoryError | MemoryError)
        if full or re.search("can't allocate memory|out of memory", str(error)):
            return OUT_OF_MEMORY, describe_error(error)
        traceback.print_exc()
        return FAILED, describe_error(error)
    return OK, ""


def _run_in_child(pipe: Connection, job: Job, args: tuple[Any, ...]) -> None:
    os.setpgid(0, 0)  # so that the compilers it starts can be stopped with it
    pipe.send(run_here(job, args, lambda value: pipe.send((None, value))))


class Isolator:
    """Runs jobs one at a time, within `budget` seconds in all.

    Each is forked from a server that has imported `preload`, which saves seconds a job.
    """

    def __init__(self, preload: Sequence[str], budget: float) -> None:
        self._deadline = time.monotonic() + budget
        # CUDA cannot start in the fork of a process that has asked its runtime for devices.
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
        multiprocessing.set_forkserver_preload(list(preload))
        self._context: Any = multiprocessing.get_context("forkserver")

    def stop_forking(self) -> None:
        """Start each later job in a fresh interpreter."""
        self._context = multiprocessing.get_context("spawn")

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def run(self, job: Job, *args: Any, limit: float) -> Outcome:
        """Run `job(*args)` for at most `limit` seconds, and not past the budget."""
        limit = min(limit, self.seconds_left)
        if limit <= 0:
            return Outcome(OUT_OF_TIME, "the time budget was spent before it started")
        deadline = time.monotonic() + limit
        values: list[Any] = []
        ours, theirs = self._context.Pipe(duplex=False)
        process = self._context.Process(target=_run_in_child, args=(theirs, job, args))
        process.start()
        theirs.close()
        try:
            while time.monotonic() < deadline:
                alive = process.is_alive()
                if ours.poll(0.5):
                    status, value = ours.recv()
                    if status is not None:
                        process.join(2)  # time to release its semaphores and files
                        return Outcome(status, value, values)
                    values.append(value)
                elif not alive:  # a helper of the dead job may hold the pipe open
                    raise EOFError
            return Outcome(OUT_OF_TIME, f"stopped after {limit:.0f} s", values)
        except EOFError:
            process.join()
            if process.exitcode == -signal.SIGKILL:
                return Outcome(OUT_OF_MEMORY, "killed by the system", values)
            return Outcome(FAILED, f"ended with exit code {process.exitcode}", values)
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()
            ours.close()
