import pytest
import torch
from torch import nn

from fastlin._kernels import cpu
from fastlin._tape.rules import base
from fastlin._tape.rules.windows import Windows, taps
from tests.helpers.support import assert_close, assert_matches_dense, choices, forced
from tests.jacobian.test_sketched import check as check_sketches
from tests.kernels.sketches import product_operands, sketched_products
from tests.kernels.triton.arena import Arena


@pytest.mark.parametrize("add", [False, True])
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    "images, height, width, inputs, outputs",
    [
        (1, 1, 1, 16, 16),
        (2, 4, 4, 32, 16),
        (3, 7, 10, 16, 80),
        (5, 13, 9, 48, 112),
        (26, 4, 3, 528, 144),
    ],
)
def test_against_a_sum_over_the_window(
    back_end, set_threads, threads, add, images, height, width, inputs, outputs
):
    set_threads(threads)
    torch.manual_seed(0)
    x, filters = torch.randn(images, height, width, inputs), torch.randn(3, 3, inputs, outputs)
    if add:  # as a layer stores them
        filters = filters.permute(3, 2, 0, 1).contiguous().permute(2, 3, 1, 0)
    guarded = torch.randn(images + 2, height, width, outputs)
    if not add:
        guarded[1:-1] = torch.nan
    before = guarded.clone()
    bordered = nn.functional.pad(x.double(), (0, 0, 1, 1, 1, 1))
    expected = sum(
        bordered[:, i : i + height, j : j + width] @ filters[i, j].double()
        for i in range(3)
        for j in range(3)
    )
    back_end.convolve_3x3(guarded[1:-1], x, filters, add)
    assert_close(guarded[1:-1], expected + (before[1:-1] if add else 0), 2e-5)
    assert torch.equal(guarded[[0, -1]], before[[0, -1]])


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    "copies, images, height, width, inputs, outputs, length",
    [(1, 1, 1, 1, 16, 16, 144), (3, 2, 7, 10, 80, 32, 131), (1, 2, 37, 30, 16, 48, 144)],
)
def test_filters_are_sketched_as_their_gradients_are(
    back_end, set_threads, threads, copies, images, height, width, inputs, outputs, length
):
    set_threads(threads)
    arena = Arena(torch.device("cpu"), torch.float32)
    shape = copies, 1, images, height * width, outputs, 9 * inputs, outputs, length
    out, g, _, *hashes = product_operands(arena, shape)
    x = torch.randn(images, inputs, height, width, generator=torch.Generator().manual_seed(0))
    expected = sketched_products(out, g, nn.functional.unfold(x, 3, padding=1).mT[None], *hashes)
    operands = out, g.unflatten(2, (height, width)), x.movedim(1, 3), *hashes
    back_end.sketch_filters(*operands)
    arena.check_guards()
    assert_close(out, expected, 2e-5)
    with pytest.raises(ValueError, match="have no sketch"):
        cpu.sketch_filters(out, operands[1][:, :1, 1:], *operands[2:])
    with pytest.raises(ValueError, match="outside the sketch"):
        cpu.sketch_filters(out[..., 1:], *operands[1:])


def test_what_is_not_served():
    out, x, filters = torch.ones(1, 4, 4, 16), torch.ones(1, 4, 4, 16), torch.ones(3, 3, 16, 16)
    assert cpu.convolve_3x3(out, x[..., :5], filters[:, :, :5], False) is NotImplemented
    assert cpu.convolve_3x3(out.double(), x.double(), filters.double(), False) is NotImplemented
    with pytest.raises(ValueError, match="does not give"):
        cpu.convolve_3x3(out[:, :3], x, filters, False)


@pytest.mark.parametrize("schedule", ["rows", "streamed"])
def test_a_network_goes_through_it(schedule):
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(32, 48, 3, padding=1), nn.Tanh(), nn.Conv2d(48, 32, 3, padding=1), nn.Tanh()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 2)),
    )
    with forced(schedule):
        J = assert_matches_dense(model, torch.randn(4, 32, 18, 15), tolerance=2e-5)
    assert "convolve_3x3" in choices(J)["C++"]


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-5), (torch.float64, 1e-13)])
@pytest.mark.parametrize("seed", range(6))
def test_taps_give_torch_s_convolution_and_its_transpose(
    back_end, set_threads, seed, dtype, tolerance
):
    set_threads(1 + seed % 3)
    torch.manual_seed(seed)
    axes, images, (inputs, outputs) = 1 + seed % 3, 1 + 14 * seed, torch.randint(1, 15, (2,))
    bounds = (7, 12), (1, 4), (1, 4), (0, 3), (1, 3)
    windows = Windows(*(tuple(torch.randint(*ends, (axes,)).tolist()) for ends in bounds))
    x = torch.randn(images, inputs, *windows.extent, dtype=dtype)
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if seed % 2 else x
    weight = torch.randn(outputs, inputs, *windows.size, dtype=dtype)
    convolve = getattr(nn.functional, f"conv{axes}d")
    expected, pull = torch.func.vjp(
        lambda x: convolve(x, weight.double(), None, *windows[2:]).flatten(2), x.double()
    )
    g, filters = torch.randn(expected.shape, dtype=dtype), weight.flatten(2)

    forward = back_end.convolve_taps(x.flatten(2), taps(windows, False), filters.permute(2, 1, 0))
    assert_close(forward, expected, tolerance)
    backward = back_end.convolve_taps(g, taps(windows, True), filters.permute(2, 0, 1))
    assert_close(backward, pull(g.double())[0].flatten(2), tolerance)
    patches = back_end.gather_taps(x.flatten(2), taps(windows, False))
    assert_close(torch.einsum("nqcw,kcw->nkq", patches, filters), expected, tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_patches_of_an_image_with_its_channels_last(back_end, dtype):
    torch.manual_seed(0)
    for channels, window in (3, 9), (16, 1), (17, 3), (64, 9), (131, 16), (70, 49):
        x = Arena(torch.device("cpu"), dtype).normal(2, 11, channels).mT
        table = torch.randint(-1, 11, (5, window))
        expected = (x[:, :, table] * (table >= 0)).transpose(1, 2)
        assert torch.equal(back_end.gather_taps(x, table), expected)


@pytest.mark.parametrize("images", [1, 2, 3, 301])
def test_patches_whose_taps_read_neighbours(back_end, set_threads, images):
    set_threads(3)
    torch.manual_seed(0)
    x = Arena(torch.device("cpu"), torch.float32).normal(images, 3, 29)
    for window in 2, 8, 19:
        table = torch.arange(-window, 30)[:, None] + torch.arange(window)
        table[(table < 0) | (table > 28)] = -1
        expected = (x[:, :, table] * (table >= 0)).transpose(1, 2)
        assert torch.equal(back_end.gather_taps(x, table), expected)


def test_a_tap_may_not_read_past_the_image():
    with pytest.raises(ValueError, match="reads past"):
        cpu.gather_taps(torch.ones(2, 3, 4), torch.tensor([[0, 4]]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_channels_last(back_end, set_threads, dtype):
    set_threads(3)
    for shape in (
        (1, 1, 1),
        (2, 16, 1),
        (2, 3, 3),
        (2, 16, 16),
        (2, 17, 275),
        (3, 43, 517),
        (5, 64, 258),
    ):
        x = Arena(torch.device("cpu"), dtype).normal(*shape)
        got = back_end.channels_last(x)
        assert got.is_contiguous() and torch.equal(got, x.mT)
    assert cpu.channels_last(x[:, ::2]) is cpu.channels_last(x.bfloat16()) is NotImplemented


def test_large_images_have_their_channels_moved_by_the_kernel(monkeypatch):
    monkeypatch.setattr(base, "_FEWEST_MOVED", 1)
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 17, 3), nn.BatchNorm2d(17), nn.ReLU(), nn.Conv2d(17, 18, 3, 2)
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(18, 2))
    chosen = check_sketches(model.eval(), torch.randn(3, 3, 9, 8), 2e-5)
    assert "channels_last" in chosen["C++"]
