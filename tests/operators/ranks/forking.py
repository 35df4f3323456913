"""Running a script's ranks as forked processes, which talk over the loopback interface."""

import multiprocessing
import os
import sys

import torch


def prepare():
    """Call it before any of torch's arithmetic, since a fork does not keep its threads."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    torch.set_num_threads(1)


def run_ranks(count, run, *arguments):
    """Call `run(rank, *arguments)` in `count` processes, and wait for them all."""
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=run, args=(rank, *arguments)) for rank in range(count)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
