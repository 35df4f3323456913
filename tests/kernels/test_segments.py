import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastlin._kernels import Segments

WIDTH = 40
edges = st.integers(0, WIDTH)


def columns_of(segments):
    return [column for start, stop in segments.ranges for column in range(start, stop)]


@settings(deadline=None, derandomize=True)
@given(st.lists(st.tuples(edges, edges), max_size=6), st.integers(1, 9))
def test_segments_behave_as_a_set_of_columns(ranges, length):
    columns = sorted({column for start, stop in ranges for column in range(start, stop)})
    segments = Segments(ranges)
    assert columns_of(segments) == columns
    assert segments.width == len(columns)
    assert len({segments, Segments((column, column + 1) for column in columns)}) == 1
    assert columns_of(segments.complement(WIDTH)) == sorted(set(range(WIDTH)) - set(columns))
    for state, packed in segments:
        assert columns[packed] == list(range(WIDTH))[state]

    tiles = segments.tiles(length, torch.device("cpu")).tolist()
    assert all(0 < size <= length for _, _, size in tiles)
    tiled = [(packed + i, state + i) for state, packed, size in tiles for i in range(size)]
    assert tiled == list(enumerate(columns))
