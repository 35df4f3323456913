"""The kernel between two sets of factored rows, against the rows written out."""

import pytest
import torch

from tests.helpers.support import assert_close

TOLERANCE = {torch.float32: 1e-5, torch.float64: 1e-13}
#: The rows of each side, and the widths of each layer's two factors.
SIZES = [
    (1, 1, (1, 1)),
    (301, 1, (80, 7, 72, 80, 1, 72, 153, 0)),
    (1, 203, (5, 0)),
    (77, 131, (19, 37, 3, 0, 2, 1)),
    (13, 64, (2, 700)),
    (3, 5, ()),
]


def written_out(factors):
    rows = [torch.zeros(len(factors[0]), 0).double()]
    for g, a in zip(factors[::2], factors[1::2], strict=True):
        g, a = g.cpu().double(), a.cpu().double()
        rows.append((g[:, :, None] * a[:, None]).flatten(1) if a.shape[1] else g)
    return torch.cat(rows, 1)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_cross(back_end, set_threads, sizes, dtype):
    *shape, widths = sizes
    torch.manual_seed(0)
    mine, theirs = ([torch.randn(n, k + 3, dtype=dtype)[:, 1:-2] for k in widths] for n in shape)
    for threads in 1, 3:
        set_threads(threads)
        whole = torch.full((shape[0] + 1, shape[1] + 5), torch.nan, dtype=dtype)
        back_end.factored_cross(out := whole[:-1, 2:-3], mine, theirs)
        assert whole.isnan().sum() == whole.numel() - out.numel()
        if widths:
            assert_close(out, written_out(mine) @ written_out(theirs).T, TOLERANCE[dtype])
        else:
            assert not out.any()


def test_factors_that_do_not_fit_are_refused(compiled):
    ones = torch.ones
    for mine, theirs in [
        ([ones(2, 3), ones(2, 4)], [ones(5, 3), ones(5, 3)]),
        ([ones(1, 3), ones(1, 4)], [ones(5, 3), ones(5, 4)]),
        ([ones(2, 3)], [ones(5, 3)]),
    ]:
        with pytest.raises(ValueError, match="not the factors"):
            compiled.factored_cross(ones(2, 5), mine, theirs)
