// Sums of outer products, written where they belong: in the rows of J, or in the state.
#pragma once

#include "panels.h"

namespace fastlin {
namespace {

template <class S, int Rows, int Wide>
__attribute__((noinline)) void outer_block(const S* rows, Index down, Index across, const S* panel,
                                           Index depth, Matrix<S> out, Index columns, bool add) {
  FASTLIN_UNROLL for (int i = 0; i < Rows; ++i) {
    for (Index j = 0; j < columns; j += kLineBytes / sizeof(S)) {
      __builtin_prefetch(out.data + i * out.stride + j, 1, 2);
    }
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

// Entries [row, row + count) of left's positions [first, first + depth), for one sample.
template <class S>
void mix(const OuterSums<S>& p, Index sample, Index first, Index depth, Index row, Index count,
         S* to) {
  for (Index k = 0; k < depth; ++k, to += kChunk) {
    const S* from = p.left.data + (first + k) * p.left.position + row;
    const S* shares = p.mixing.coefficients + sample * p.mixing.stride +
                      (first + k) / p.mixing.positions * p.mixing.outputs;
    for (Index j = 0; j < count; j += kLanes<S>) {
      Vector<S> sum = {};
      for (Index c = 0; c < p.mixing.outputs; ++c) {
        const S* at = from + c * p.left.inner + j;
        sum += shares[c] * (j + kLanes<S> <= count ? load(at) : load_first(at, count - j));
      }
      store(to + j, sum);
    }
  }
}

// An item is (outer, block of columns, inner, chunk of rows). Neighbours share packed panels.
template <class S>
void outer_sums(const OuterSums<S>& p, Index start, Index stop, S* scratch) {
  const Index blocks = block_count(p.columns, kPanelColumns), chunks = block_count(p.rows, kChunk);
  const Index block_width = even_block(p.columns, kPanelColumns, kPanelVectors * kLanes<S>);
  const Index most = even_block(p.depth, kPanelDepth, 1);
  const Index sharing = p.right.inner ? chunks : chunks * p.inner;
  S *panels = scratch, *chunk = scratch + kPanelColumns * kPanelDepth;
  for (Index end; start < stop; start = end) {
    end = smaller(stop, (start / sharing + 1) * sharing);
    const Index outer = start / chunks / p.inner / blocks;
    const Index column = start / chunks / p.inner % blocks * block_width;
    const Index columns = smaller(block_width, p.columns - column);
    for (Index first = 0; first < p.depth && columns > 0; first += most) {
      const Index depth = smaller(most, p.depth - first);
      const Factor<S>&a = p.left, &b = p.right;
      pack_panels(b.data + outer * b.outer + start / chunks % p.inner * b.inner +
                      first * b.position + column * b.entry,
                  b.position, b.entry, depth, columns, panels);
      for (Index item = start; item < end; ++item) {
        const Index inner = item / chunks % p.inner, row = item % chunks * kChunk;
        const Index count = smaller(kChunk, p.rows - row);
        const S* rows = chunk;
        Index down = 1, across = kChunk;
        if (p.mixing.coefficients) {
          mix(p, inner, first, depth, row, count, chunk);
        } else {
          const S* from =
              a.data + outer * a.outer + inner * a.inner + first * a.position + row * a.entry;
          if (a.position <= kChunk) {
            rows = from, down = a.entry, across = a.position;
          } else {  // read in place, distant positions would compete for the same cache sets
            pack(from, a.position, a.entry, depth, count, chunk, kChunk, kChunk);
          }
        }
        S* out = p.out + outer * p.out_outer + inner * p.out_inner + row * p.out_row + column;
        in_blocks<kPanelRows>(0, count, [&](Index i, auto tall) {
          for_each_panel<S>(columns, [&](Index j, auto wide) {
            constexpr int kWide = decltype(wide)::value;
            outer_block<S, decltype(tall)::value, kWide>(
                rows + i * down, down, across, panels + j * depth, depth,
                {out + i * p.out_row + j, p.out_row}, smaller(kWide * kLanes<S>, columns - j),
                p.add || first > 0);
          });
        });
      }
    }
  }
}

}  // namespace
}  // namespace fastlin
