"""What the CUDA back end promises besides values. The same checks run on a card and the shim."""

import itertools
from unittest import mock

import torch

from fastlin._kernels import Window, cuda

from .values import CASES, CHANNELS_LAST, ORDERS, PLANAR, WINDOWS, Inputs


def dense_in(t, order):
    return t.permute(order).is_contiguous()


def layouts_are_kept_without_copies(device):
    draw, wanted = Inputs(device, torch.float32), (True, True, True)
    for order in ORDERS:
        t, winners = draw(3, 2, 8, 12, order=order), draw.indices(12, 2, 8, 12)
        unit = draw(2, 8, 12, order=(0, 1, 2) if order in PLANAR else (0, 2, 1))
        primals, dw = (unit, draw(8), draw(8), True), draw.sliced(3, 8)
        with mock.patch.object(cuda, "_launch", wraps=cuda._launch) as launch:
            results = [
                cuda.batch_norm_jvp(t, dw, dw, *primals),
                cuda.batch_norm_vjp(t, *primals, wanted)[0],
                cuda.activation_product(t, unit),
                cuda.max_pool_jvp(t, winners),
                cuda.max_pool_vjp(t, winners, 20),
            ]
        assert all(dense_in(result, order) for result in results), order
        for call, primal in zip(launch.call_args_list, [unit] * 3 + [winners] * 2, strict=True):
            read = {a.data_ptr() for a in call.args[2:] if torch.is_tensor(a)}
            assert {t.data_ptr(), primal.data_ptr()} <= read, (call.args[0], order)
        alone = cuda.batch_norm_jvp(None, dw, None, *primals)
        assert dense_in(alone, PLANAR[0] if order in PLANAR else CHANNELS_LAST[0])
    for order in (0, 1, 2, 3), (0, 2, 3, 1):
        pooled = cuda.avg_pool_jvp(draw(3, 8, 7, 9, order=order), WINDOWS[1])
        assert dense_in(pooled, order)
        assert dense_in(cuda.avg_pool_vjp(pooled, WINDOWS[1], (7, 9)), order)


def spoiled(t):
    """Stand-ins for one tensor of a call that leave its arguments unfit for the kernels."""
    yield t.to(torch.float16 if t.is_floating_point() else torch.int32)
    yield t.to("meta")
    yield t[..., :0]
    yield t[None, None]
    if t.is_floating_point():
        yield t.clone().requires_grad_()


def unfit_arguments_are_declined(device):
    with mock.patch.object(cuda, "_launch", side_effect=AssertionError("launched")):
        for name, cases in CASES.items():
            calls = cases(Inputs(device, torch.float32))
            arguments = next(a for a in calls if a[0].numel() > 100 and all_present(a))
            tensors = [i for i, a in enumerate(arguments) if torch.is_tensor(a)]
            for index in tensors:
                others = list(spoiled(arguments[index]))
                if len(tensors) > 1 and not name.startswith(("embedding", "max_pool")):
                    others.append(arguments[index][..., 1:])
                for other in others:
                    changed = *arguments[:index], other, *arguments[index + 1 :]
                    assert getattr(cuda, name)(*changed) is NotImplemented, (name, index, other)

        draw = Inputs(device, torch.float32)
        t, ids = draw(2, 3, 7, 9), draw.indices(3, 4)
        declined = [
            cuda.layer_norm_jvp(None, None, None, draw(3, 4), draw(3), None, True),
            cuda.max_pool_jvp(t, draw.indices(9, 3, 6, 4)),
            cuda.max_pool_vjp(t, draw.indices(9, 3, 7, 8), 9),
            cuda.max_pool_vjp(t, draw.indices(9, 3, 7, 9), 0),
            cuda.avg_pool_jvp(t, WINDOWS[0]._replace(divisor_override=0)),
            cuda.avg_pool_vjp(t, WINDOWS[0], (7, 9)),
            cuda.embedding_accumulate(draw(2, 3, 5), draw(2, 4, 6), ids, -1),
            cuda.embedding_accumulate(draw(2, 3, 5), draw(2, 4, 5).double(), ids, -1),
        ]
        with mock.patch("torch.are_deterministic_algorithms_enabled", return_value=True):
            declined.append(cuda.embedding_accumulate(draw(2, 3, 5), draw(2, 4, 5), ids, -1))
        assert all(result is NotImplemented for result in declined)


def all_present(arguments):
    return all(argument is not None for argument in arguments)


def windows_are_those_torch_accepts(device):
    t = Inputs(device, torch.float32)(1, 1, 5, 2)
    for size, stride, padding, ceil in itertools.product(range(9), range(4), range(-1, 4), [0, 1]):
        window = Window((size, 1), (stride, 1), (padding, 0), bool(ceil), False, None)
        got = cuda.avg_pool_jvp(t, window)
        try:
            expected = torch.nn.functional.avg_pool2d(t.cpu(), *window)
        except RuntimeError:
            assert got is NotImplemented, window
        else:
            torch.testing.assert_close(got.cpu(), expected)


def shared_winners_are_summed_in_order(device):
    g = Inputs(device, torch.float32)(2, 1, 2, 300)
    winners = torch.zeros(1, 2, 300, dtype=torch.int64, device=device)
    expected = sum(g.flip(-1).unbind(-1))
    for _ in range(3):
        assert torch.equal(cuda.max_pool_vjp(g, winners, 1)[..., 0], expected)


CHECKS = {
    check.__name__: check
    for check in (
        layouts_are_kept_without_copies,
        unfit_arguments_are_declined,
        windows_are_those_torch_accepts,
        shared_winners_are_summed_in_order,
    )
}
