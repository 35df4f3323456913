// The core of a matrix product: a few rows of one operand, entry by entry, times a packed panel of
// the other. Only the panel is copied, so the rows may be the state itself.
#pragma once

#include "simd.h"

namespace fastlin {
namespace {

// The sums and one row of a panel must fit in the registers.
constexpr int kPanelVectors = kRegisters / 8;

inline Index smaller(Index a, Index b) { return a < b ? a : b; }

// The size of equal blocks that cover `items`: at most `most`, and a multiple of `unit`.
inline Index even_block(Index items, Index most, Index unit) {
  return block_count(block_count(items, block_count(items, most)), unit) * unit;
}

// Calls body(column, Count<vectors>) for each panel of `columns`.
template <class S, class Body>
inline void for_each_panel(Index columns, Body body) {
  in_blocks<kPanelVectors>(0, block_count(columns, kLanes<S>),
                           [&](Index vector, auto wide) { body(vector * kLanes<S>, wide); });
}

// Copies (depth, columns) entries to rows `step` apart, and pads each with zeros to `width`. Unless
// `width` is `columns`, it is whole vectors.
template <class S>
inline void pack(const S* from, Index down, Index across, Index depth, Index columns, S* to,
                 Index width, Index step) {
  if (across == 1 && width % kLanes<S> == 0) {
    for (Index k = 0; k < depth; ++k, from += down, to += step) {
      Index j = 0;
      for (; j + kLanes<S> <= columns; j += kLanes<S>) store(to + j, load(from + j));
      if (j < columns) store(to + j, load_first(from + j, columns - j)), j += kLanes<S>;
      for (; j < width; j += kLanes<S>) store(to + j, Vector<S>{});
    }
    return;
  }
  constexpr Index kAtOnce = kLineBytes / sizeof(S);
  for (Index first = 0; first < depth; first += kAtOnce) {
    const Index last = smaller(first + kAtOnce, depth);
    Index j = 0;
    for (; down == 1 && depth >= kAtOnce && j + kLanes<S> <= columns; j += kLanes<S>) {
      for (Index k = last - kAtOnce; k < last; k += kLanes<S>) {  // which may overlap, as below
        transpose_square(from + k + j * across, across, to + k * step + j, step);
      }
    }
    for (; down == 1 && last - first >= 4 && j + 4 <= columns; j += 4) {
      for (Index k = first; k < last; k += 4) {
        const Index at = smaller(k, last - 4);  // the last block may overlap the one before
        transpose_4x4(from + at + j * across, across, to + at * step + j, step);
      }
    }
    for (; j < columns; ++j) {
      for (Index k = first; k < last; ++k) to[k * step + j] = from[k * down + j * across];
    }
    for (Index k = first; k < last; ++k) {
      for (j = columns; j < width; ++j) to[k * step + j] = 0;
    }
  }
}

// The panel that starts at column j lies at `to` + j `depth`.
template <class S>
inline void pack_panels(const S* from, Index down, Index across, Index depth, Index columns,
                        S* to) {
  for_each_panel<S>(columns, [&](Index j, auto wide) {
    constexpr Index kWidth = decltype(wide)::value * kLanes<S>;
    pack(from + j * across, down, across, depth, smaller(kWidth, columns - j), to + j * depth,
         kWidth, kWidth);
  });
}

// sums += rows panel, where entry k of row i is rows[i * down + k * across].
template <class S, int Rows, int Wide>
__attribute__((always_inline)) inline void multiply_panel(const S* rows, Index down, Index across,
                                                          const S* panel, Index depth,
                                                          Vector<S> (&sums)[Rows][Wide]) {
  for (Index k = 0; k < depth; ++k, rows += across, panel += Wide * kLanes<S>) {
    Vector<S> line[Wide];
    FASTLIN_UNROLL for (int j = 0; j < Wide; ++j) line[j] = load(panel + j * kLanes<S>);
    FASTLIN_UNROLL for (int i = 0; i < Rows; ++i) {
      FASTLIN_UNROLL for (int j = 0; j < Wide; ++j) sums[i][j] += rows[i * down] * line[j];
    }
  }
}

}  // namespace
}  // namespace fastlin
