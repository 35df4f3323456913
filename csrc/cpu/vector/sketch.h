// Folded rows, and products of folded sides, added to a sketch from a shift for each row.
#pragma once

#include "fold.h"

namespace fastlin {
namespace {

template <class R>
inline const R* matrix_of(const Side<R>& side, Index example, Index output) {
  return side.values.data + example * side.values.outer + output * side.values.inner;
}

template <class S, class R>
void sketch_rows(const RowSketch<R>& p, const Piece<S>& piece, S* scratch) {
  const Side<R>& side = p.rows;
  const R* signs = p.row_signs.data + piece.example * p.row_signs.example;
  const Index* shifts = p.shifts.data + piece.example * p.shifts.example;
  const bool transposed = along_positions(side) && piece.stop - piece.start >= kLanes<S>;
  for (Index c = 0; c < piece.outputs; ++c) {
    const R* from = matrix_of(side, piece.example, piece.output + c);
    const auto add = [&](Index s, auto term) {
      const S sign = read(signs + s * p.row_signs.position, S{});
      if (sign == 0) return;
      S* to = piece.out.data + c * piece.out.stride + shifts[s * p.shifts.position];
      add_shifted(to, side.length, [=](Index j, auto like) { return sign * term(j, like); });
    };
    const auto add_folded = [&](Index s, const S* row) {
      add(s, [=](Index j, auto like) { return read(row + j, like); });
    };
    for (Index s = piece.start; s < piece.stop; s += transposed ? kStaged : 1) {
      const R *x = from + s * side.values.position, *by = side.signs;
      if (transposed) {
        const Index depth = smaller(kStaged, piece.stop - s), step = odd_lines<S>(side.length);
        const Folded<S> rows = fold(side, from, &s, depth, scratch + kStaged * step);
        pack(rows.data, rows.position, rows.entry, depth, side.length, scratch, side.length, step);
        for (Index k = 0; k < depth; ++k) add_folded(s + k, scratch + k * step);
      } else if (side.length == side.width && side.values.entry == 1) {
        add(s, [=](Index j, auto like) { return read(by + j, like) * read(x + j, like); });
      } else if (read(signs + s * p.row_signs.position, S{}) != 0) {
        fold_position(side, x, scratch);
        add_folded(s, scratch);
      }
    }
  }
}

// Rows may overlap in `out`, so each is stored before the next is read.
template <class S, int Rows, int Wide>
__attribute__((noinline)) void shifted_block(const S* rows, Index down, Index across,
                                             const S* panel, Index depth, S* out,
                                             const Index* shifts, const S* signs, Index columns) {
  Vector<S> sums[Rows][Wide] = {};
  multiply_panel(rows, down, across, panel, depth, sums);
  FASTLIN_UNROLL for (int i = 0; i < Rows; ++i) {
    const S sign = signs ? signs[i] : 1;
    FASTLIN_UNROLL for (int j = 0; j < Wide; ++j) {
      S* to = out + shifts[i] + j * kLanes<S>;
      const Index count = columns - j * kLanes<S>;
      if (j + 1 < Wide || count == kLanes<S>) {
        store(to, load(to) + sign * sums[i][j]);
      } else {
        store_first(to, load_first(to, count) + sign * sums[i][j], count);
      }
    }
  }
}

// Adds rows [start, stop) of left' right, where the right is packed in panels.
template <class S>
void add_product(Folded<S> left, const S* panels, Index depth, Index length, Index start,
                 Index stop, const Index* shifts, S* out) {
  const Index block = even_block(length, kPanelColumns / 2, kPanelVectors * kLanes<S>);
  for (Index column = 0; column < length; column += block) {
    const Index columns = smaller(block, length - column);
    in_blocks<kPanelRows>(start, stop, [&](Index i, auto tall) {
      for_each_panel<S>(columns, [&](Index j, auto wide) {
        constexpr int kWide = decltype(wide)::value;
        shifted_block<S, decltype(tall)::value, kWide>(
            left.data + i * left.entry, left.entry, left.position, panels + (column + j) * depth,
            depth, out + column + j, shifts + i, left.signs ? left.signs + i : nullptr,
            smaller(kWide * kLanes<S>, columns - j));
      });
    });
  }
}

// The same for one position. Rows that are not zero are listed first, which takes no branch.
template <class S>
void add_rank_one(const S* left, const S* right, Index length, Index start, Index stop,
                  const Index* shifts, S* out) {
  constexpr Index kAtOnce = 256;
  for (Index live[kAtOnce]; start < stop; start += kAtOnce) {
    Index count = 0;
    for (Index i = start; i < smaller(start + kAtOnce, stop); ++i) {
      live[count] = i;
      count += left[i] != 0;
    }
    for (Index k = 0; k < count; ++k) {
      const S scale = left[live[k]];
      add_shifted(out + shifts[live[k]], length,
                  [=](Index j, auto like) { return scale * read(right + j, like); });
    }
  }
}

// A narrow left that needs no folding is read in place, and takes its signs after the product.
template <class S, class R>
Folded<S> fold_left(const Side<R>& side, const R* from, const Index* positions, Index depth,
                    S* to) {
  if constexpr (sizeof(R) == sizeof(S)) {
    const Factor<S>& x = side.values;
    const bool consecutive = depth > 1 && positions[depth - 1] - positions[0] == depth - 1;
    if (consecutive && side.length == side.width && x.entry == 1 && x.position <= kNear) {
      return {from + positions[0] * x.position, x.position, 1, side.signs};
    }
  }
  return fold(side, from, positions, depth, to);
}

// Folds a side into panels, a few positions at a time. One position's panels are its folded row.
template <class S, class R>
void fold_panels(const Side<R>& side, const R* from, const Index* positions, Index depth,
                 S* staging, S* panels) {
  if (depth == 1) return fold_position(side, from + *positions * side.values.position, panels);
  const Index most = along_positions(side) ? kStaged : 4;
  for (Index k = 0; k < depth; k += most) {
    const Index count = smaller(most, depth - k);
    const Folded<S> some = fold(side, from, positions + k, count, staging);
    for_each_panel<S>(side.length, [&](Index j, auto wide) {
      constexpr Index kWidth = decltype(wide)::value * kLanes<S>;
      pack(some.data + j * some.entry, some.position, some.entry, count,
           smaller(kWidth, side.length - j), panels + j * depth + k * kWidth, kWidth, kWidth);
    });
  }
}

// Whether a side is zero at a position, for all of the piece's outputs.
template <class S, class R>
bool vanishes(const Side<R>& side, const Piece<S>& piece, Index position) {
  for (Index c = 0; c < (side.values.inner ? piece.outputs : 1); ++c) {
    const R* from = matrix_of(side, piece.example, piece.output + c);
    if (any_nonzero<S>(from + position * side.values.position, side.width)) return false;
  }
  return true;
}

// A side that all outputs share is folded once for them.
template <class S, class R>
void sketch_products(const ProductSketch<R>& p, const Piece<S>& piece, S* scratch) {
  const Side<R>&left = p.left, &right = p.right;
  const bool by_rows = cut_by_rows(p.positions);
  const bool sparse = left.values.entry == 1 && right.values.entry == 1 && p.positions > 1;
  const Index top = by_rows ? piece.start : 0, bottom = by_rows ? piece.stop : left.length;
  const Index stop = by_rows ? p.positions : piece.stop;
  Index at = by_rows ? 0 : piece.start;
  const Index deepest = sketch_depth(p.positions, left.length + right.length);
  const Index most = stop - at > deepest ? even_block(stop - at, deepest, 1) : deepest;
  S* panels = scratch + folded_size<S>(deepest, left.length);
  S* staging = panels + folded_size<S>(deepest, right.length);
  while (at < stop) {
    Index live[kPanelDepth], depth = 0;
    for (; at < stop && depth < most; ++at) {
      if (!sparse || !(vanishes(left, piece, at) || vanishes(right, piece, at))) live[depth++] = at;
    }
    Folded<S> rows = {};
    for (Index c = 0; c < piece.outputs && depth > 0; ++c) {
      if (c == 0 || left.values.inner) {
        const R* from = matrix_of(left, piece.example, piece.output + c);
        rows = fold_left(left, from, live, depth, scratch);
      }
      if (c == 0 || right.values.inner) {
        fold_panels(right, matrix_of(right, piece.example, piece.output + c), live, depth, staging,
                    panels);
      }
      S* out = piece.out.data + c * piece.out.stride;
      if (depth == 1) {
        add_rank_one(rows.data, panels, right.length, top, bottom, p.shifts, out);
      } else {
        add_product(rows, panels, depth, right.length, top, bottom, p.shifts, out);
      }
    }
  }
}

// The sum of term(j)^2 over [start, stop), in a precision in which no float's square overflows.
template <class Term>
double sum_squares(Index start, Index stop, Term term) {
  constexpr int kSums = 4 * kLanes<double>;
  double sums[kSums] = {}, total = 0;
  for (; start + kSums <= stop; start += kSums) {
    for (int k = 0; k < kSums; ++k) sums[k] += term(start + k) * term(start + k);
  }
  for (; start < stop; ++start) total += term(start) * term(start);
  for (double sum : sums) total += sum;
  return total;
}

template <class S>
void sketch_units(const UnitBlocks<S>& p, Index row, double* lengths, S* out) {
  const Index size = p.size, overrun = p.width - size;
  double least = 0;
  for (Index layer = 0; layer < p.layers; ++layer) {
    const S* x = p.data + (layer * p.rows + row) * p.width;
    lengths[layer] = __builtin_sqrt(
        sum_squares(0, overrun, [=](Index j) { return double(x[j]) + x[size + j]; }) +
        sum_squares(overrun, size, [=](Index j) { return double(x[j]); }));
    if (least < p.floor * lengths[layer]) least = p.floor * lengths[layer];
  }
  for (Index j = 0; j < size; ++j) out[j] = 0;
  for (Index layer = 0; layer < p.layers; ++layer) {
    if (lengths[layer] == 0) continue;
    const S* x = p.data + (layer * p.rows + row) * p.width;
    const double scale = 1 / (lengths[layer] < least ? least : lengths[layer]);
    for (Index j = 0; j < overrun; ++j) out[j] += S(scale * (double(x[j]) + x[size + j]));
    for (Index j = overrun; j < size; ++j) out[j] += S(scale * x[j]);
  }
}

}  // namespace
}  // namespace fastlin
