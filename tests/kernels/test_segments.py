from unittest import mock

from hypothesis import given, settings
from hypothesis import strategies as st

from fastlin._kernels import Segments
from fastlin._kernels import segments as module

WIDTH = 40
edges = st.integers(0, WIDTH)


def columns_of(segments):
    return [column for start, stop in segments.ranges for column in range(start, stop)]


@settings(deadline=None, derandomize=True)
@given(st.lists(st.tuples(edges, edges), max_size=6))
def test_segments_behave_as_a_set_of_columns(ranges):
    columns = sorted({column for start, stop in ranges for column in range(start, stop)})
    segments = Segments(ranges)
    assert columns_of(segments) == columns
    assert segments.width == len(columns)
    assert len({segments, Segments((column, column + 1) for column in columns)}) == 1
    assert columns_of(segments.complement(WIDTH)) == sorted(set(range(WIDTH)) - set(columns))
    for state, packed in segments:
        assert columns[packed] == list(range(WIDTH))[state]


def pairs_of(table):
    return [(state + i, packed + i) for state, packed, size in table.tolist() for i in range(size)]


@settings(deadline=None, derandomize=True)
@given(st.lists(st.tuples(edges, edges), max_size=6), st.sampled_from([1, 4]), st.integers(1, 9))
def test_spaced_segments_are_tiled_in_vectors_but_for_their_ends(ranges, multiple, long):
    with mock.patch.object(module, "_WORTH_A_LAUNCH", long):
        plain = Segments(ranges)
        segments = plain.spaced(multiple)
        bulk, ragged = segments.tiles(8, multiple)
        alone = segments.tiles(8, multiple, rows=False)
    assert segments.ranges == plain.ranges and (segments == plain) == (not segments.gaps)
    places = [(column, segments.packed(column)) for column in columns_of(plain)]
    gaps = [column for gap in segments.gaps for column in range(gap.start, gap.stop)]
    assert sorted([packed for _, packed in places] + gaps) == list(range(segments.width))
    assert sorted(pairs_of(bulk) + pairs_of(ragged)) == places
    assert sorted(pairs_of(alone[0]) + pairs_of(alone[1])) == [(c, c) for c, _ in places]
    assert all(0 < size <= 8 for table in (bulk, ragged) for size in table[:, 2])
    assert not (bulk % multiple).any() and not (alone[0] % multiple).any()
    for start, stop in segments.ranges:
        if stop - start >= long + 2 * multiple:
            assert sum(start <= c < stop for c, _ in pairs_of(ragged)) < 2 * multiple
