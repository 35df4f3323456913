"""A GPU's memory, rounding and collectives, with what torch would say of one made up."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

import fastlin
from fastlin._data import as_inputs
from fastlin._model import ModelAdapter, adapter
from fastlin._planner.cost import Machine
from fastlin._runtime import memory, precision, ranks
from fastlin._solvers import projection
from tests.helpers.accelerators import tf32
from tests.helpers.support import distribution_of, forced
from tests.helpers.zoo import Net

CPU, CUDA, GB = torch.device("cpu"), torch.device("cuda", 0), 10**9
F32, F64, BF16 = torch.float32, torch.float64, torch.bfloat16


class Allocator:
    """Torch's statistics for an 80 GB card, of which others have taken 10, in GB."""

    def __init__(self, used, cached=0, fragments=0, peak=0, fraction=1.0):
        self.used, self.fragments, self.peak, self.fraction = used, fragments, peak, fraction
        self.reserved = self.ever_reserved = used + cached + fragments

    def hold_briefly(self, size):
        new = max(0, self.used + self.fragments + size - self.reserved)
        self.reserved, self.ever_reserved = self.reserved + new, self.ever_reserved + new
        self.peak = max(self.peak, self.used + size)

    def empty_cache(self):
        self.reserved = self.used + self.fragments

    def stats(self, device):
        return {
            "allocated_bytes.all.current": self.used * GB,
            "allocated_bytes.all.peak": self.peak * GB,
            "inactive_split_bytes.all.current": self.fragments * GB,
            "reserved_bytes.all.current": self.reserved * GB,
            "reserved_bytes.all.allocated": self.ever_reserved * GB,
        }

    def installed(self):
        return mock.patch.multiple(
            torch.cuda,
            memory_stats=self.stats,
            empty_cache=self.empty_cache,
            mem_get_info=lambda _: ((70 - self.reserved) * GB, 80 * GB),
            get_per_process_memory_fraction=lambda _: self.fraction,
            reset_peak_memory_stats=mock.Mock(side_effect=AssertionError("reset")),
        )


@pytest.mark.parametrize(
    ("settings", "free"),
    [
        ({"cached": 20}, 65),
        ({"cached": 20, "fragments": 7}, 58),
        ({"cached": 20, "fragments": 7, "fraction": 0.5}, 28),
        ({"fraction": 0.05}, 0),
    ],
)
def test_fragments_and_what_the_process_may_not_take_are_not_free(settings, free):
    with Allocator(5, **settings).installed():
        assert memory.available(CUDA) == free * GB


@pytest.mark.parametrize(("job", "fragments", "reported"), [(3, 0, 5), (3, 1, 6), (50, 1, 52)])
def test_the_peak_leaves_out_earlier_work(job, fragments, reported):
    allocator = Allocator(2, cached=40, fragments=fragments, peak=42)
    with allocator.installed():
        peak = memory.watch_peak(CUDA)
        allocator.hold_briefly(job)
        allocator.empty_cache()  # as capturing a graph does
        assert peak() == reported * GB


@pytest.mark.gpu
@pytest.mark.real_card(reason="it reads the counts of CUDA's allocator")
def test_memory_on_a_card():
    torch.empty(4 * GB, dtype=torch.uint8, device=CUDA)
    mark, before = torch.cuda.max_memory_allocated(CUDA), torch.cuda.memory_allocated(CUDA)
    report = fastlin.fit(nn.Linear(3, 2).to(CUDA), torch.randn(9, 3), "classification").report
    assert before < report.peak_memory < before + 2 * GB
    assert torch.cuda.max_memory_allocated(CUDA) == mark
    torch.cuda.set_per_process_memory_fraction((before + 4 * GB) / torch.cuda.mem_get_info(0)[1], 0)
    try:
        assert GB < memory.available(CUDA) <= 4 * GB
        assert torch.empty(memory.budget(None, CUDA), dtype=torch.uint8, device=CUDA).numel() > GB
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, 0)


@pytest.mark.parametrize(
    ("config", "device", "carrier"),
    [
        ("cpu:gloo,cuda:gloo", CUDA, CPU),
        ("cpu:gloo", CUDA, CPU),
        ("cpu:gloo,cuda:nccl", CUDA, CUDA),
        ("cpu:gloo,cuda:nccl", CPU, CPU),
        ("cpu:mpi,cuda:mpi", CUDA, CUDA),
        ("cuda:nccl", CUDA, CUDA),
        ("cuda:nccl", CPU, None),
    ],
)
def test_messages_go_where_the_group_has_a_back_end(config, device, carrier):
    answers = {"get_rank": 0, "get_world_size": 2, "get_backend_config": config}
    calls = {name: mock.Mock(return_value=value) for name, value in answers.items()}
    with mock.patch.multiple(ranks.dist, ProcessGroup=SimpleNamespace, **calls):
        if carrier is None:
            with pytest.raises(fastlin.FastlinError, match="no back end for the model's device"):
                ranks.Ranks(SimpleNamespace(), device)
        else:
            assert ranks.Ranks(SimpleNamespace(), device)._device == carrier


@pytest.mark.parametrize(
    ("products", "convolutions", "convolves", "coarse"),
    [(0, 0, 1, False), (0, 1, 0, False), (0, 1, 1, True), (1, 0, 0, True)],
)
def test_tf32_counts_only_where_it_runs(products, convolutions, convolves, coarse):
    with tf32(products, convolutions):
        assert precision.rounding(F32, CUDA, convolves) == (2.0**-10 if coarse else 2.0**-23)
        for dtype, device in (F32, CPU), (F64, CUDA), (BF16, CUDA):
            assert precision.rounding(dtype, device, convolves) == torch.finfo(dtype).eps


def test_the_planner_knows_that_tf32_is_faster():
    def speeds(dtype, *settings):
        with tf32(*settings):
            machine = Machine.of(CUDA, dtype)
        return machine.speed, machine.speed * machine.convolving

    (slow, _), (fast, _) = speeds(F32, 0, 0), speeds(F32, 1, 1)
    assert fast > 4 * slow
    assert speeds(F32, 0, 1) == pytest.approx((slow, fast))
    assert speeds(F32, 1, 0) == pytest.approx((fast, slow))
    assert all(speeds(dtype, 1, 1) == speeds(dtype, 0, 0) for dtype in (F64, BF16))


@pytest.mark.parametrize(
    ("change", "convolutions", "splits"), [(4e-3, 1, True), (4e-3, 0, False), (4e-2, 1, False)]
)
def test_halves_may_differ_from_their_batch_by_tf32_s_rounding(change, convolutions, splits):
    model = Net(lambda self, x: self.conv(x) * (1 + change * (len(x) > 2)), conv=nn.Conv1d(2, 2, 1))
    adapter, inputs = ModelAdapter(model.float(), None), as_inputs(torch.randn(4, 2, 3))
    on_cpu = ModelAdapter(model, None).forward
    adapter.device, adapter.forward = CUDA, on_cpu
    with tf32(0, convolutions):
        assert adapter.splits(inputs) == splits


def as_if_tf32(dtype, device, convolves=False):
    return precision.TF32_EPS if convolves else torch.finfo(dtype).eps


def twins():
    """A convolution, and examples in pairs that differ by no more than TF32's rounding."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(12, 2))
    x = torch.randn(3, 2, 5)
    return model, torch.cat((x, x * (1 + 2.0**-11 * torch.randn_like(x))))


def test_a_noiseless_exact_fit_drops_what_tf32_could_have_made():
    model, x = twins()
    settings = {"params": "all", "solver": fastlin.Exact(), "prior_std": 1.0}

    def rank(noise_std):
        posterior = fastlin.fit(model, x, "classification", noise_std=noise_std, **settings)
        return int(distribution_of(posterior).spectrum.eigenvalues.count_nonzero())

    assert rank(0) == 12
    with mock.patch.object(adapter, "rounding", as_if_tf32):
        assert (rank(0), rank(0.1)) == (6, 12)


@pytest.mark.parametrize(("schedule", "damping"), [("rows", 2.0**-23), ("streamed", 2.0**-10)])
def test_projection_damps_a_system_that_went_through_tf32_convolutions(schedule, damping):
    (model, x), run = twins(), projection._ProjectionRun
    settings = {"params": "all", "solver": fastlin.Projection(), "noise_std": 0}
    with (
        mock.patch.object(adapter, "rounding", as_if_tf32),
        mock.patch.object(run, "_factorise", autospec=True, side_effect=run._factorise) as spy,
        forced(schedule),
    ):
        fastlin.fit(model, x, "classification", **settings)
    assert {call.args[2] for call in spy.call_args_list} == {damping}
