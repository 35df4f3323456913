import pickle

import pytest

from bench.harness.isolation import Isolator, Outcome, run_here


@pytest.fixture
def in_process(monkeypatch):
    """Runs jobs in this process, which spares each its imports. They are still pickled both ways.

    Returns a list that gathers each job and its arguments.
    """
    calls = []

    def run(self, job, *args, limit):
        calls.append((job, *args))
        values = []
        status, reason = run_here(*pickle.loads(pickle.dumps((job, args))), values.append)
        return Outcome(status, reason, pickle.loads(pickle.dumps(values)))

    monkeypatch.setattr(Isolator, "run", run)
    monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # so that it is undone afterwards
    return calls
