"""The value checks of the CUDA back end. The same ones run on a card and under the shim.

Each kernel's cases are built from seeded inputs and compared with its reference in float64.
"""

import itertools
import mmap

import torch

from fastlin._kernels import Window, cuda, state_dtype
from fastlin._kernels.dispatch import KERNELS
from fastlin._kernels.probe import mismatch

DTYPES = {"float32": torch.float32, "float64": torch.float64, "bfloat16": torch.bfloat16}

# Orders in memory of (T, N, K, S), outermost first.
PLANAR = [(0, 1, 2, 3), (1, 0, 2, 3)]
CHANNELS_LAST = [(0, 1, 3, 2), (1, 0, 3, 2), (1, 3, 0, 2)]
ORDERS = PLANAR + CHANNELS_LAST
SAMPLES_LAST = (1, 2, 3, 0)
SUBSETS = [s for s in itertools.product([True, False], repeat=3) if any(s)]


class Inputs:
    def __init__(self, device, dtype):
        self.device, self.dtype = torch.device(device), dtype
        self.generator = torch.Generator().manual_seed(1)

    def __call__(self, *shape, order=None, dtype=None):
        """Normal values off zero, so that a dropped mean shows."""
        values = torch.randn(shape, generator=self.generator, dtype=torch.float64) + 0.25
        return self.place(values.to(dtype or self.dtype), order)

    def indices(self, below, *shape, order=None):
        return self.place(torch.randint(below, shape, generator=self.generator), order)

    def place(self, values, order):
        order = order or range(values.ndim)
        options = {"dtype": values.dtype, "device": self.device}
        return torch.empty_permuted(values.shape, list(order), **options).copy_(values)

    def sliced(self, *shape, start=1, gap=3, dtype=None):
        """A slice of wider rows, as a parameter's share of the state is."""
        width = torch.Size(shape[1:]).numel()
        return self(shape[0], start + width + gap, dtype=dtype)[:, start:-gap].view(shape)

    def stepped(self, *shape):
        """No axis has unit stride."""
        return self(*shape, 2)[..., 0]

    def far(self, *shape, dtype=None):
        """Two samples that lie more than 2**31 elements apart."""
        values = self(2, *shape, dtype=dtype)
        stride = 2**31 + 64
        size = stride + values[0].numel()
        if self.device.type == "cpu":  # pages that are never touched take no memory
            pages = mmap.mmap(-1, size * values.element_size())
            memory = torch.frombuffer(pages, dtype=values.dtype)
        else:
            memory = values.new_empty(size)
        return memory.as_strided(values.shape, (stride, *values.stride()[1:])).copy_(values)


def pick(values, present):
    return [value if keep else None for value, keep in zip(values, present, strict=True)]


# Narrower than a warp, one warp, several; packed or not; the widest held in registers, and wider.
ROW_SHAPES = [
    *[(1, 1, 1), (3, 70, 3), (2, 300, 8), (3, 5, 37), (2, 37, 72), (3, 5, 131), (2, 41, 768)],
    *[(2, 3, 1023), (1, 5, 4096), (2, 2, 1031), (1, 3, 8200)],
]


def rows(draw):
    """Pairs of a tangent (T, R, D) and a primal (R, D)."""
    for shape in ROW_SHAPES:
        yield draw(*shape), draw(*shape[1:])
    yield draw(3, 5, 24, order=(1, 0, 2)), draw.sliced(5, 24, start=8, gap=8)
    yield draw.sliced(3, 5, 24), draw(5, 24)
    yield draw(3, 5, 24), draw.sliced(5, 24)
    yield draw.stepped(3, 5, 24), draw(5, 24, order=(1, 0))
    yield draw(5, 24).expand(3, 5, 24), draw(5, 24)
    if draw.dtype == torch.bfloat16:
        yield draw.far(5, 24), draw(5, 24)


def channels(draw):
    """Pairs of a tangent (T, N, K, S) and a primal (N, K, S)."""
    for index, order in enumerate(ORDERS):
        primal = (0, 1, 2) if order in PLANAR else (0, 2, 1)
        shapes = [(3, 2, 5, 7), (2, 3, 24, 40)]
        if index in (0, 2):  # many chunks, many tiles of channels, one cell, one channel
            shapes += [
                (1, 3, 3, 1499),
                (1, 5, 8, 3400),
                (2, 2, 264, 3),
                (3, 7, 16, 1),
                (2, 3, 1, 9),
            ]
        for shape in shapes:
            yield draw(*shape, order=order), draw(*shape[1:], order=primal)
    yield draw(2, 3, 8, 16, order=CHANNELS_LAST[0]), draw(3, 8, 16)
    yield draw(2, 3, 8, 16), draw(3, 8, 16, order=(0, 2, 1))
    yield draw.sliced(2, 3, 8, 16), draw(3, 8, 16)
    yield draw.stepped(2, 3, 8, 16), draw.stepped(3, 8, 16)
    yield draw(2, 3, 8, 1).expand(2, 3, 8, 16), draw(3, 8, 16)
    if draw.dtype == torch.bfloat16:
        yield draw.far(3, 8, 16), draw(3, 8, 16)


def norm_arguments(draw, pairs, optional, rstd_axis):
    """Each pair with both kinds of statistics, then `optional` with every part left out in turn."""
    for index, (t, unit) in enumerate(pairs):
        for flag in True, False:
            rstd, weight = draw(unit.shape[rstd_axis]), draw(unit.shape[1])
            yield t, (unit, rstd, weight if (index + flag) % 3 else None, flag), SUBSETS[0]
    for (t, unit), subset, flag in itertools.product(optional, SUBSETS, [True, False]):
        rstd, weight = draw.stepped(unit.shape[rstd_axis]), draw.stepped(unit.shape[1])
        yield t, (unit, rstd, weight, flag), subset


def layer_norm_arguments(draw):
    optional = [(draw(2, 5, width), draw(5, width)) for width in (1, 11, 24)]
    return norm_arguments(draw, rows(draw), optional, 0)


def batch_norm_arguments(draw):
    optional = [(draw(2, 3, 8, 8, order=o), draw(3, 8, 8)) for o in (PLANAR[0], CHANNELS_LAST[0])]
    return norm_arguments(draw, channels(draw), optional, 1)


def norm_jvp(draw, arguments):
    for t, primals, present in arguments:
        shape = len(t), t.shape[2]
        tangents = t, draw.sliced(*shape), draw.sliced(*shape, start=8, gap=8)
        yield *pick(tangents, present), *primals


def norm_vjp(arguments):
    for g, primals, wanted in arguments:
        yield g, *primals, wanted


def activation_product(draw):
    yield from channels(draw)
    yield draw(19, 2, 8, 3, order=SAMPLES_LAST), draw(2, 8, 3)
    yield draw(7), draw()
    yield draw(37, 16), draw(16)
    yield draw(11, 2, 3, 2, 4, 5, order=(1, 4, 5, 0, 2, 3)), draw(2, 3, 2, 4, 5)


def softmax_product(draw):
    kinds = itertools.cycle(itertools.product([False, True], repeat=2))
    for t, logits in rows(draw):
        for _ in range(4 if t.numel() < 2000 else 3):
            yield t, logits.copy_(logits.softmax(-1)), *next(kinds)
    yield draw(3, 10), draw(10).softmax(-1), False, False
    yield draw(2, 3, 4, 8, order=(2, 0, 1, 3)), draw(3, 4, 8).softmax(-1), True, False


def pools(draw):
    """Shapes (T, N, K, S), orders and winners. Random winners repeat, up to 40 times."""
    for order in [*ORDERS, SAMPLES_LAST]:
        primal = (0, 2, 1) if order in CHANNELS_LAST else None
        yield (3, 2, 5, 37), order, draw.indices(37, 2, 5, 11, order=primal)
        yield (19, 1, 8, 3), order, draw.indices(3, 1, 8, 40)
    yield (1, 3, 70, 9), CHANNELS_LAST[0], draw.indices(9, 3, 70, 1)
    yield (2, 1, 1, 700), PLANAR[0], draw.indices(700, 1, 1, 600)
    yield (2, 2, 3, 1), PLANAR[0], draw.indices(1, 2, 3, 40)


def max_pool_jvp(draw):
    for shape, order, winners in pools(draw):
        yield draw(*shape, order=order), winners
    if draw.dtype == torch.bfloat16:
        yield draw.far(2, 3, 9), draw.indices(9, 2, 3, 4)


def max_pool_vjp(draw):
    for shape, order, winners in pools(draw):
        yield draw(shape[0], *winners.shape, order=order), winners, shape[3]
    if draw.dtype == torch.bfloat16:
        yield draw.far(2, 3, 4), draw.indices(9, 2, 3, 4), 9


WINDOWS = [
    Window((2, 2), (2, 2), (0, 0), False, True, None),
    Window((3, 2), (2, 1), (1, 0), False, False, None),
    Window((4, 4), (2, 3), (1, 1), True, True, None),  # the last windows overhang the padding
    Window((4, 4), (2, 3), (1, 2), True, False, None),
    Window((2, 2), (2, 2), (1, 1), True, True, None),  # rounding up would start past the input
    Window((1, 2), (3, 4), (0, 0), True, True, 3),  # some inputs are in no window
    Window((5, 7), (1, 2), (2, 3), False, False, None),
    Window((7, 9), (7, 9), (0, 0), False, True, None),
]


def averages(draw):
    for window, order in itertools.product(WINDOWS, [(0, 1, 2, 3), (0, 2, 3, 1)]):
        yield (11, 3, 7, 9), order, window
        yield (5, 8, 7, 9), order, window
    yield (2, 11, 19, 17), (0, 1, 2, 3), Window((19, 17), (1, 1), (0, 0), False, True, None)
    yield (3, 8, 7, 9), (3, 1, 0, 2), WINDOWS[1]


def avg_pool_jvp(draw):
    for shape, order, window in averages(draw):
        yield draw(*shape, order=order), window
    yield draw.sliced(3, 7, 9, 8).permute(0, 3, 1, 2), WINDOWS[1]
    if draw.dtype == torch.bfloat16:
        yield draw.far(3, 7, 9), WINDOWS[1]


def avg_pool_vjp(draw):
    for shape, order, window in averages(draw):
        pooled = torch.nn.functional.avg_pool2d(torch.zeros(shape), *window).shape
        yield draw(*pooled, order=order), window, shape[2:]
    if draw.dtype == torch.bfloat16:
        yield draw.far(3, 4, 8), WINDOWS[1], (7, 9)


def look_ups(draw):
    state = state_dtype(draw.dtype)
    yield draw(3, 7, 37, dtype=state), draw.indices(7, 19), 2
    yield draw(19, 5, 24, dtype=state), draw.indices(5, 50), 0
    yield draw(1, 1, 1, dtype=state), draw.indices(1, 300), -1
    yield draw.sliced(3, 7, 24, dtype=state), draw.indices(7, 19, 2)[:, 0], -1
    yield draw.sliced(2, 7, 776, start=4, gap=4, dtype=state), draw.indices(7, 9), 6
    if draw.dtype == torch.bfloat16:
        yield draw.far(7, 8, dtype=state), draw.indices(7, 19), 2


def embedding_accumulate(draw):
    orders = itertools.cycle([(0, 1, 2), (1, 0, 2), (2, 1, 0)])
    for tables, ids, padding in look_ups(draw):
        yield tables, draw(len(tables), len(ids), tables.shape[2], order=next(orders)), ids, padding


CASES = {
    "layer_norm_jvp": lambda draw: norm_jvp(draw, layer_norm_arguments(draw)),
    "layer_norm_vjp": lambda draw: norm_vjp(layer_norm_arguments(draw)),
    "batch_norm_jvp": lambda draw: norm_jvp(draw, batch_norm_arguments(draw)),
    "batch_norm_vjp": lambda draw: norm_vjp(batch_norm_arguments(draw)),
    "activation_product": activation_product,
    "softmax_product": softmax_product,
    "max_pool_jvp": max_pool_jvp,
    "max_pool_vjp": max_pool_vjp,
    "avg_pool_jvp": avg_pool_jvp,
    "avg_pool_vjp": avg_pool_vjp,
    "embedding_jvp": look_ups,
    "embedding_accumulate": embedding_accumulate,
}


def exact(value):
    """A contiguous copy on the CPU, in float64 if it is floating-point."""
    if not torch.is_tensor(value):
        return value
    dtype = torch.float64 if value.is_floating_point() else value.dtype
    return value.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)


def assert_rounded(got, expected):
    """`got` is `expected`, summed in float32 or better and rounded once.

    Sums in bfloat16 would fail: the absolute part of the bound is float32's in either dtype.
    """
    summing = 20 * torch.finfo(state_dtype(got.dtype)).eps * max(1.0, expected.abs().max().item())
    rounding = torch.finfo(got.dtype).eps / 2
    torch.testing.assert_close(exact(got), expected, rtol=rounding, atol=summing)


def describe(arguments):
    return [(tuple(a.shape), a.stride()) if torch.is_tensor(a) else a for a in arguments]


def check_call(name, arguments):
    wide = [exact(argument) for argument in arguments]
    expected, got = KERNELS[name][0](*wide), getattr(cuda, name)(*arguments)
    assert got is not NotImplemented
    lead = next(a for a in arguments if a is not None)
    if not isinstance(expected, tuple):
        got, expected = (got,), (expected,)
    for ours, theirs in zip(got, expected, strict=True):
        assert (ours is None) == (theirs is None)
        if ours is not None:
            assert (ours.dtype, ours.device) == (lead.dtype, lead.device)
            assert_rounded(ours, theirs)
    for index, (argument, before) in enumerate(zip(arguments, wide, strict=True)):
        if name == "embedding_accumulate" and index == 0:
            assert_rounded(argument, before)
        elif torch.is_tensor(argument):
            assert torch.equal(exact(argument), before), "an input was changed"


def check_values(name, device, dtype):
    for arguments in CASES[name](Inputs(device, dtype)):
        try:
            check_call(name, arguments)
        except (AssertionError, RuntimeError) as error:
            raise AssertionError(f"{name}{describe(arguments)}: {error}") from error
    reference, probe = KERNELS[name]
    assert mismatch(getattr(cuda, name), reference, probe, torch.device(device), dtype) is None
