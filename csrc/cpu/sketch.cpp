// Sharing a sketch among threads. Shifts overlap, so each row of `out` has one writer.
#include <limits>

#include "machine.h"
#include "scratch.h"

namespace fastlin {
namespace {

template <class S, class R>
const SketchLoops<S, R>& sketch_loops(Machine machine) {
  if constexpr (std::is_same_v<R, BFloat16>) {
    return machine.variant->bf16_sketch;
  } else {
    return loops_of<S>(machine).sketch;
  }
}

// How many entries of a row the shifts reach with `length` after each. A negative one reaches all.
Index reach_of(ByPosition<Index> shifts, Index examples, Index positions, Index length) {
  uint64_t most = 0;
  for (Index n = 0; n < (shifts.example ? examples : 1); ++n) {
    const Index* row = shifts.data + n * shifts.example;
    for (Index s = 0; s < positions; ++s) most = std::max(most, uint64_t(row[s * shifts.position]));
  }
  return Index(std::min(most, uint64_t(std::numeric_limits<Index>::max() - length))) + length;
}

// Calls body(piece, scratch) until all `units` of every row are covered. A row takes as long as
// touching `work` numbers, and only its first `reach` entries are written.
//
// Where whole rows would leave threads idle, a share may start inside one. It sums that piece in a
// spare row, and the spare rows are added in order at the end.
template <class S, class Body>
void for_each_piece(Machine machine, const Sketch<S>& out, Index units, Index work, Index reach,
                    Index scratch_size, Body body) {
  const Index rows = out.examples * out.outputs;
  int shares = share_count(machine, rows * units, rows * work);
  const bool cut = rows % shares && rows < 8 * shares && rows * work / shares >= 4 * reach;
  if (!cut) shares = int(std::min<Index>(shares, rows));
  const Index grain = cut ? 1 : units, items = rows * units / grain;
  const Scratch<S> scratch(shares, scratch_size), spare(shares, cut ? reach : 0);
  const auto row_at = [&](Index example, Index output) {
    return out.data + example * out.example + output * out.output;
  };

  for_each_share(machine, shares, items, [&](int share, Index start, Index stop) {
    for (start *= grain, stop *= grain; start < stop;) {
      const Index row = start / units, example = row / out.outputs, output = row % out.outputs;
      const Index first = start % units, last = std::min(units, first + stop - start);
      Piece<S> piece = {{row_at(example, output), out.output}, example, output, 1, first, last};
      if (first > 0) {
        piece.out.data = spare.of(share);
        std::fill_n(piece.out.data, reach, S(0));
      } else if (last == units) {
        piece.outputs = std::min(out.outputs - output, (stop - start) / units);
      }
      body(piece, scratch.of(share));
      start += piece.outputs * (last - first);
    }
  });
  if (!cut) return;
  for_each_share(machine, shares, reach, [&](int, Index start, Index stop) {
    for (int share = 1; share < shares; ++share) {
      const Index item = items * share / shares, row = item / units;
      if (item % units == 0) continue;
      S* to = row_at(row / out.outputs, row % out.outputs) + start;
      std::transform(to, to + stop - start, spare.of(share) + start, to, std::plus<>());
    }
  });
}

}  // namespace

template <class S, class R>
bool sketch_rows(Machine machine, const Sketch<S>& out, const RowSketch<R>& p) {
  const Index length = p.rows.length, reach = reach_of(p.shifts, out.examples, p.positions, length);
  if (reach > out.width) return false;
  const bool staged = p.rows.values.entry != 1 && p.positions > 1;
  const Index size =
      staged ? kStaged * odd_lines<S>(length) + folded_size<S>(kStaged, length) : length;
  for_each_piece(machine, out, p.positions, p.positions * p.rows.width, reach, size,
                 [&](const Piece<S>& piece, S* scratch) {
                   sketch_loops<S, R>(machine).rows(p, piece, scratch);
                 });
  return true;
}

template <class S, class R>
bool sketch_products(Machine machine, const Sketch<S>& out, const ProductSketch<R>& p) {
  const Index rows = p.left.length, length = p.right.length;
  const Index reach = reach_of({p.shifts, 0, 1}, 1, rows, length);
  if (reach > out.width) return false;
  const Index depth = sketch_depth(p.positions, rows + length);
  const Index size = folded_size<S>(depth, rows) + folded_size<S>(depth, length) +
                     folded_size<S>(std::min(depth, kStaged), length);
  const Index work = p.positions * (p.left.width + p.right.width) +
                     rows * length * (1 + p.positions / kWorkPerElement);
  for_each_piece(machine, out, cut_by_rows(p.positions) ? rows : p.positions, work, reach, size,
                 [&](const Piece<S>& piece, S* scratch) {
                   sketch_loops<S, R>(machine).products(p, piece, scratch);
                 });
  return true;
}

bool sketch_filters(Machine machine, const Sketch<float>& out, const FilterSketch& p) {
  const Index reach = reach_of({p.shifts, 0, 1}, 1, p.outputs, p.length);
  if (reach > out.width) return false;
  const Index patches = ((p.height + 3) / 4) * ((p.width + 3) / 4);
  const Index depth = std::min(patches, kSummed);
  const Index plane = (depth + 2) * whole_groups(p.inputs) + plane_size(depth, kFilters) +
                      plane_size(kFilters, kGroup);
  for_each_piece(machine, out, patches, patches * p.inputs * p.outputs, reach,
                 kPlanes * plane + (kFilters + 1) * 9 * p.inputs,
                 [&](const Piece<float>& piece, float* scratch) {
                   machine.variant->sketch_patches(p, piece, scratch);
                 });
  return true;
}

template <class S>
void sketch_units(Machine machine, const UnitBlocks<S>& p, S* out) {
  const int shares = share_count(machine, p.rows, p.layers * p.rows * p.width);
  const Scratch<double> lengths(shares, p.layers);
  for_each_share(machine, shares, p.rows, [&](int share, Index start, Index stop) {
    for (Index row = start; row < stop; ++row) {
      loops_of<S>(machine).sketch_units(p, row, lengths.of(share), out + row * p.size);
    }
  });
}

template <class S>
void sketch_rings(Machine machine, const Rings<S>& p, Index width, S* out) {
  const Index group = p.group, left = p.buckets % group, packed = 2 * kGroup * kGroup;
  const int shares = share_count(machine, p.count, p.count * p.buckets);
  const Scratch<S> scratch(shares, packed + kGroup + p.buckets);
  for_each_share(machine, shares, p.count, [&](int share, Index start, Index stop) {
    S *const panels = scratch.of(share), *const last = panels + packed;
    S* const mixed = last + kGroup;
    const auto mix = [&](const S* from, Index groups, S* to) {
      const Factor<S> given = {from, 0, 0, 1, group}, mixer = {p.mixer, 0, 0, group, 1};
      const OuterSums<S> job = {to, 0, 0, group, given, mixer, 1, 1,
                                groups, group, group, false, {}};
      loops_of<S>(machine).outer_sums(job, {1, kGroup, group}, 0, 1, panels);
    };
    for (Index row = start; row < stop; ++row) {
      const S* ring = p.rows.data + row * p.rows.stride;
      mix(ring, p.buckets / group, mixed);
      if (left) {
        std::copy_n(mixed + p.buckets - group, group - left, last);
        std::copy_n(ring + p.buckets - left, left, last + group - left);
        mix(last, 1, mixed + p.buckets - group);
      }
      S* __restrict sums = out + row * width;
      std::fill_n(sums, width, S(0));
      for (Index lap = 0; lap < p.buckets; lap += width) {
        const Index* order = p.order + lap;
        const Index length = std::min(width, p.buckets - lap);
        for (Index j = 0; j < length; ++j) sums[j] += mixed[order[j]];
      }
    }
  });
}

template void sketch_rings(Machine, const Rings<float>&, Index, float*);
template void sketch_rings(Machine, const Rings<double>&, Index, double*);
template void sketch_units(Machine, const UnitBlocks<float>&, float*);
template void sketch_units(Machine, const UnitBlocks<double>&, double*);
template bool sketch_rows(Machine, const Sketch<float>&, const RowSketch<float>&);
template bool sketch_rows(Machine, const Sketch<float>&, const RowSketch<BFloat16>&);
template bool sketch_rows(Machine, const Sketch<double>&, const RowSketch<double>&);
template bool sketch_products(Machine, const Sketch<float>&, const ProductSketch<float>&);
template bool sketch_products(Machine, const Sketch<float>&, const ProductSketch<BFloat16>&);
template bool sketch_products(Machine, const Sketch<double>&, const ProductSketch<double>&);

}  // namespace fastlin
