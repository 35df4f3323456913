// Sums of outer products, written where they belong: in the rows of J, or in the state.
#pragma once

#include "panels.h"

namespace fastlin {
namespace {

template <class S, int Rows, int Wide>
__attribute__((always_inline)) inline void outer_block(const S* rows, Index down, Index across,
                                                       const S* panel, Index depth, Matrix<S> out,
                                                       Index columns, bool add) {
  FASTLIN_UNROLL for (int i = 0; i < Rows; ++i) {
    FASTLIN_UNROLL for (int j = 0; j < Wide * kLanes<S>; j += kLineBytes / sizeof(S)) {
      __builtin_prefetch(out.data + i * out.stride + j, 1, 3);
    }
    __builtin_prefetch(out.data + i * out.stride + columns - 1, 1, 3);
  }
  Vector<S> sums[Rows][Wide] = {};
  multiply_panel(rows, down, across, panel, depth, sums);
  FASTLIN_UNROLL for (int i = 0; i < Rows; ++i) {
    FASTLIN_UNROLL for (int j = 0; j < Wide; ++j) {
      S* to = out.data + i * out.stride + j * kLanes<S>;
      const Index count = columns - j * kLanes<S>;
      if (j + 1 < Wide || count == kLanes<S>) {
        store(to, add ? load(to) + sums[i][j] : sums[i][j]);
      } else {
        store_first(to, add ? load_first(to, count) + sums[i][j] : sums[i][j], count);
      }
    }
  }
}

// Entry k of row i lies at data[i / kPanelRows * block + i % kPanelRows * down + k * across].
template <class S>
struct Strips {
  const S* data;
  Index block, down, across;
};

template <class S>
inline Strips<S> in_place(const S* data, Index down, Index across) {
  return {data, kPanelRows * down, down, across};
}

// `count` rows times one panel, which stays in the first-level cache.
template <class S, int Wide>
__attribute__((noinline)) void outer_panel(Strips<S> rows, Index count, const S* panel, Index depth,
                                           Matrix<S> out, Index columns, bool add) {
  in_blocks<kPanelRows>(0, count, [&](Index i, auto tall) __attribute__((always_inline)) {
    outer_block<S, decltype(tall)::value, Wide>(
        rows.data + i / kPanelRows * rows.block, rows.down, rows.across, panel, depth,
        {out.data + i * out.stride, out.stride}, columns, add);
  });
}

// `count` rows times the first `depth` rows of panels that were packed with `packed` rows.
template <class S>
inline void outer_panels(Strips<S> rows, Index count, const S* panels, Index packed, Index depth,
                         Matrix<S> out, Index columns, bool add) {
  for_each_panel<S>(columns, [&](Index j, auto wide) {
    constexpr int kWide = decltype(wide)::value;
    outer_panel<S, kWide>(rows, count, panels + j * packed, depth, {out.data + j, out.stride},
                          smaller(kWide * kLanes<S>, columns - j), add);
  });
}

// Deals one position's `count` entries among strips that are `block` apart.
template <class S>
inline void deal(const S* from, Index count, S* to, Index block) {
  for (; count >= kPanelRows; count -= kPanelRows, from += kPanelRows, to += block) {
    __builtin_memcpy(to, from, kPanelRows * sizeof(S));
  }
  for (Index i = 0; i < count; ++i) to[i] = from[i];
}

// Entries [row, row + count) of left's positions [first, first + depth), for one sample.
template <class S>
Strips<S> mix(const OuterSums<S>& p, Index sample, Index first, Index depth, Index row, Index count,
              S* to) {
  const Index step = odd_lines<S>(count), outputs = p.mixing.outputs, inner = p.left.inner;
  const Index whole = count / kLanes<S> * kLanes<S>;
  const S* shares =
      p.mixing.coefficients + sample * p.mixing.stride + first / p.mixing.positions * outputs;
  const S* from = p.left.data + first * p.left.position + row;
  for (Index k = 0, at = first % p.mixing.positions; k < depth; ++k, from += p.left.position) {
    S* line = to + k * step;
    const S share = shares[0];
    for (Index j = 0; j < whole; j += kLanes<S>) {
      Vector<S> sum = share * load(from + j);
      for (Index c = 1; c < outputs; ++c) sum += shares[c] * load(from + c * inner + j);
      store(line + j, sum);
    }
    if (whole < count) {
      Vector<S> sum = {};
      for (Index c = 0; c < outputs; ++c) {
        sum += shares[c] * load_first(from + c * inner + whole, count - whole);
      }
      store(line + whole, sum);
    }
    if (++at == p.mixing.positions) at = 0, shares += outputs;
  }
  return in_place<S>(to, 1, step);
}

// `count` rows of `depth` entries: in place if they lie close, or else copied to `to`, since
// distant ones would compete for the same cache sets. They are to meet so many `columns`.
template <class S>
Strips<S> strips(const S* from, Index down, Index across, Index count, Index depth, Index columns,
                 S* to) {
  if (across == 1 && down > kPanelDepth && columns > 2 * kGroup) {
    const Index step = odd_lines<S>(depth);
    pack(from, down, 1, count, depth, to, block_count(depth, kLanes<S>) * kLanes<S>, step);
    return in_place<S>(to, step, 1);
  }
  if (across <= kNear) return in_place(from, down, across);
  if (down != 1) {
    pack(from, across, down, depth, count, to, count, count);
    return in_place<S>(to, 1, count);
  }
  const Index block = odd_lines<S>(kPanelRows * depth);
  for (Index k = 0; k < depth; ++k) {
    deal(from + k * across, count, to + k * kPanelRows, block);
  }
  return {to, block, 1, kPanelRows};
}

// The items [start, stop) of a job with one position, whose matrices are too small to pack.
template <class S>
void outer_products(const OuterSums<S>& p, Index start, Index stop) {
  const Index last = p.columns - kLanes<S>;
  for (Index item = start; item < stop; ++item) {
    const Index outer = item / p.inner, inner = item % p.inner;
    const S* left = p.left.data + outer * p.left.outer + inner * p.left.inner;
    const S* right = p.right.data + outer * p.right.outer + inner * p.right.inner;
    S* out = p.out + outer * p.out_outer + inner * p.out_inner;
    for (Index i = 0; i < p.rows; ++i, out += p.out_row) {
      const S factor = left[i * p.left.entry];
      for (Index j = 0; j < last; j += kLanes<S>) store(out + j, factor * load(right + j));
      store(out + last, factor * load(right + last));  // which may overlap the one before
    }
  }
}

// An item is (outer, block of columns, inner, chunk of rows). Neighbours share packed panels.
template <class S>
void outer_sums(const OuterSums<S>& p, Blocking by, Index start, Index stop, S* scratch) {
  const Index blocks = block_count(p.columns, by.columns), chunks = by.chunks;
  const bool plain = !p.add && !p.mixing.coefficients && p.right.entry == 1;
  if (plain && p.depth == 1 && blocks * chunks == 1 && p.columns >= kLanes<S>) {
    return outer_products(p, start, stop);
  }
  const auto top = [&](Index chunk) {
    return smaller(block_count(p.rows, kPanelRows) * chunk / chunks * kPanelRows, p.rows);
  };
  const Index sharing = p.right.inner ? chunks : chunks * p.inner;
  S *panels = scratch, *chunk = scratch + by.columns * by.depth;
  for (Index end; start < stop; start = end) {
    end = smaller(stop, (start / sharing + 1) * sharing);
    const Index outer = start / chunks / p.inner / blocks;
    const Index column = start / chunks / p.inner % blocks * by.columns;
    const Index columns = smaller(by.columns, p.columns - column);
    for (Index first = 0; first < p.depth; first += by.depth) {
      const Index depth = smaller(by.depth, p.depth - first);
      const Factor<S>&a = p.left, &b = p.right;
      pack_panels(b.data + outer * b.outer + start / chunks % p.inner * b.inner +
                      first * b.position + column * b.entry,
                  b.position, b.entry, depth, columns, panels);
      for (Index item = start; item < end; ++item) {
        const Index inner = item / chunks % p.inner, row = top(item % chunks);
        const Index count = top(item % chunks + 1) - row;
        const Strips<S> rows =
            p.mixing.coefficients
                ? mix(p, inner, first, depth, row, count, chunk)
                : strips(a.data + outer * a.outer + inner * a.inner + first * a.position +
                             row * a.entry,
                         a.entry, a.position, count, depth, columns, chunk);
        S* out = p.out + outer * p.out_outer + inner * p.out_inner + row * p.out_row + column;
        outer_panels(rows, count, panels, depth, depth, {out, p.out_row}, columns,
                     p.add || first > 0);
      }
    }
  }
}

}  // namespace
}  // namespace fastlin
