"""Elements more than 2^31 apart. The memory between them is mapped but never touched."""

import mmap

import torch

from fastlin._kernels import Segments

FAR = 2**31 + 5


def sparse(rows, columns):
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0)
    memory = mmap.mmap(-1, 4 * rows * columns, flags=flags)
    return torch.frombuffer(memory, dtype=torch.float32).view(rows, columns)


def whole_numbers(*shape):
    return torch.randint(-4, 5, shape, generator=torch.Generator().manual_seed(sum(shape))).float()


def check_sweeps(back_end, offsets, velocity, rows, start):
    columns = slice(start, start + 150)
    segments = Segments([(columns.start, columns.stop)])
    D, W, J = whole_numbers(3, len(offsets), 150)
    U = whole_numbers(len(offsets), len(rows))
    offsets[:, columns], velocity[:, columns], rows[:] = D, W, J

    products = back_end.block_products(offsets, velocity, rows, segments)
    assert torch.equal(torch.cat(products), torch.cat((D, W, J)) @ J.T)
    back_end.row_step(offsets, velocity, U, rows, segments, 2.0, 0.5)
    back_end.advance(offsets, velocity, segments, 4.0, 3.0)
    assert torch.equal(offsets[:, columns], D)
    assert torch.equal(velocity[:, columns], 1.5 * (W + U @ J))


def test_distant_rows(back_end):
    memory = sparse(2, FAR)
    check_sweeps(back_end, memory[:, :200], memory[:, 200:400], memory[:, 400:550], 7)


def test_distant_columns(back_end):
    memory = sparse(1, FAR + 400)
    check_sweeps(back_end, memory[:, :-200], memory[:, 200:], torch.empty(1, 150), FAR)


def test_noise_in_distant_rows(back_end):
    far, near = sparse(2, FAR)[:, :600], torch.empty(2, 600)
    for out in far, near:
        back_end.fill_normal(out, 3, 1.0)
    assert torch.equal(far, near)
