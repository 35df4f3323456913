"""Operands of the sketching kernels, and their results by the sketch's explicit matrix."""

import torch

from tests.kernels.triton.arena import assert_close, exact

#: Ways to lay out (C, N, S, width), each with guards between its rows.
LAYOUTS = {
    "entries": lambda arena, c, n, s, w: arena.normal(c, n, s, w, gap=8),
    "positions": lambda arena, c, n, s, w: arena.normal(n, c, w, s, gap=3).permute(1, 0, 3, 2),
    "neither": lambda arena, c, n, s, w: arena.normal(c, n, s, w, 2, shift=1, gap=1)[..., 0],
}


def _signs(arena, *shape):
    signs = arena.normal(*shape)
    return signs.copy_(signs.sign())


def _shifts(arena, room, *shape):
    """They reach both ends of the sketch, so that an overrun lands on a guard."""
    shifts = torch.randint(room + 1, shape, generator=torch.Generator().manual_seed(0))
    shifts.view(-1)[:1], shifts.view(-1)[-1:] = 0, room
    return shifts.to(arena.device)


def row_operands(arena, shape, layout="entries", room=37):
    outputs, examples, positions, width, length = shape
    out = arena.state(examples, outputs, room + min(length, width), gap=3, shift=1)
    rows = LAYOUTS[layout](arena, outputs, examples, positions, width)
    row_signs = _signs(arena, positions, examples).T
    row_signs[:, 1::3] = 0
    shifts = _shifts(arena, room, examples, positions)
    return [out, rows, row_signs, _signs(arena, width), shifts, length]


def product_operands(arena, shape, layouts=("entries", "entries"), room=37):
    left_outputs, right_outputs, examples, positions, height, width, places, length = shape
    outputs = right_outputs if left_outputs == 1 else left_outputs
    out = arena.state(outputs, examples, room + length, gap=3, shift=1).transpose(0, 1)
    left = LAYOUTS[layouts[0]](arena, left_outputs, examples, positions, height)
    right = LAYOUTS[layouts[1]](arena, right_outputs, examples, positions, width)
    signs = _signs(arena, height), _signs(arena, width)
    return [out, left, right, *signs, _shifts(arena, room, places), length]


def _matrix(size, row_signs, signs, shifts, length):
    """The sparse (size, rows x columns) matrix that takes a flattened gradient to its sketch."""
    places = (shifts[:, None] + torch.arange(len(signs)) % length).flatten()
    at, values = torch.stack([places, torch.arange(len(places))]), torch.outer(row_signs, signs)
    return torch.sparse_coo_tensor(at, values.flatten(), (size, len(places)), check_invariants=True)


def sketched_rows(*operands):
    (out, rows, row_signs, signs, shifts), length = map(exact, operands[:-1]), operands[-1]
    for n, example in enumerate(out):
        matrix = _matrix(out.shape[2], row_signs[n], signs, shifts[n], length)
        example += (matrix @ rows[:, n].flatten(1).T).T
    return out


def sketched_products(*operands):
    (out, left, right, row_signs, signs, shifts), length = map(exact, operands[:-1]), operands[-1]
    shifts = shifts[torch.arange(len(row_signs)) % len(shifts)]
    matrix = _matrix(out.shape[2], row_signs, signs, shifts, length)
    gradients = (left.mT @ right).transpose(0, 1).flatten(2).flatten(0, 1)
    return out + (matrix @ gradients.T).T.reshape(out.shape)


def check_units(sketch_units, arena, tolerance):
    """At odd sizes, with blocks that are faint, zero or not finite, and rows of extreme lengths."""
    for layers, size, width in (1, 1, 1), (2, 5, 10), (4, 131, 131), (5, 2051, 3100):
        blocks = arena.state(layers * 7 * width).view(layers, 7, width)
        blocks[-1, 0] *= 1e-4
        blocks[0, 1] = blocks[:, 2] = 0
        blocks[:, 3] *= 1e30
        blocks[:, 4] *= 1e-30
        blocks[-1, 5, -1], blocks[0, 6, 0] = torch.nan, torch.inf
        rings = torch.zeros(layers, 5, size, dtype=torch.float64)
        rings.index_add_(2, torch.arange(width) % size, exact(blocks)[:, :5])
        lengths = rings.norm(dim=2, keepdim=True)
        expected = (rings / lengths.maximum(0.01 * lengths.amax(0))).nan_to_num().sum(0)
        got = sketch_units(blocks, size, 0.01)
        arena.check_guards()
        assert_close(got[:5], expected, tolerance)
        assert got[5:].isnan().any(1).all()
