// The kernel between two sets of factored rows. A tile's sum over the layers stays in the
// first-level cache, so each entry of the result is written once.
#pragma once

#include "panels.h"

namespace fastlin {
namespace {

template <class S, int Rows, int Wide>
__attribute__((noinline)) void cross_tile(const Cross<S>& p, Index row, Index column,
                                          const S* panel) {
  Vector<S> total[Rows][Wide] = {}, held[Rows][Wide] = {};
  for (Index at = 0; at < p.count; ++at) {
    const Paired<S>& pair = p.pairs[at];
    Vector<S> sums[Rows][Wide] = {};
    multiply_panel(pair.mine.data + row * pair.mine.stride, pair.mine.stride, 1, panel, pair.width,
                   sums);
    panel += pair.width * Wide * kLanes<S>;
    FASTLIN_UNROLL for (int i = 0; i < Rows; ++i) {
      FASTLIN_UNROLL for (int j = 0; j < Wide; ++j) {
        if (at % 2 == 0) {
          held[i][j] = sums[i][j];
        } else {
          total[i][j] += pair.width ? held[i][j] * sums[i][j] : held[i][j];
        }
      }
    }
  }
  for (int i = 0; i < Rows; ++i) {
    FASTLIN_UNROLL for (int j = 0; j < Wide; ++j) {
      S* to = p.out.data + (row + i) * p.out.stride + column + j * kLanes<S>;
      const Index count = p.columns - column - j * kLanes<S>;
      count >= kLanes<S> ? store(to, total[i][j]) : store_first(to, total[i][j], count);
    }
  }
}

// An item is (group of columns, row). `scratch` has room for a group's entries in all the pairs.
template <class S>
void factored_cross(const Cross<S>& p, Index start, Index stop, S* scratch) {
  for (Index end; start < stop; start = end) {
    end = smaller(stop, (start / p.rows + 1) * p.rows);
    const Index first = start / p.rows * kGroup, top = start % p.rows;
    for_each_panel<S>(smaller(kGroup, p.columns - first), [&](Index j, auto wide) {
      constexpr int kWide = decltype(wide)::value;
      constexpr Index kWidth = kWide * kLanes<S>;
      const Index column = first + j, columns = smaller(kWidth, p.columns - column);
      S* to = scratch;
      for (Index at = 0; at < p.count; to += p.pairs[at++].width * kWidth) {
        const Matrix<const S> theirs = p.pairs[at].theirs;
        pack(theirs.data + column * theirs.stride, 1, theirs.stride, p.pairs[at].width, columns, to,
             kWidth, kWidth);
      }
      in_blocks<kPanelRows>(top, top + end - start, [&](Index row, auto tall) {
        cross_tile<S, decltype(tall)::value, kWide>(p, row, column, scratch);
      });
    });
  }
}

}  // namespace
}  // namespace fastlin
