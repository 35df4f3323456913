// D J' for a factored layer. Vectors run along positions, so the state is read where it lies, and
// each block of D a meets the cotangents before it leaves the registers.
#pragma once

#include "panels.h"

namespace fastlin {
namespace {

// `cotangents` is (outputs, kPanelRows, kPositions), and `totals` is (outputs, kPositions).
template <class S, int Rows, int Wide>
__attribute__((noinline)) void contract_block(const S* rows, Index down, const S* panel,
                                              Index depth, const S* cotangents, Index outputs,
                                              S* totals) {
  Vector<S> sums[Rows][Wide] = {};
  multiply_panel(rows, down, 1, panel, depth, sums);
  for (Index c = 0; c < outputs; ++c, totals += kPositions) {
    FASTLIN_UNROLL for (int j = 0; j < Wide; ++j) {
      Vector<S> total = {};
      FASTLIN_UNROLL for (int i = 0; i < Rows; ++i) {
        total += sums[i][j] * load(cotangents + (c * kPanelRows + i) * kPositions + j * kLanes<S>);
      }
      store(totals + j * kLanes<S>, load(totals + j * kLanes<S>) + total);
    }
  }
}

// An item is (group of positions, row of the weight). Adds to `sums`, (samples, examples, outputs).
template <class S>
void factored_products(const Factored<S>& p, Index start, Index stop, S* scratch, double* sums) {
  const Index all = p.examples * p.positions, group = even_block(all, kPositions, kLanes<S>);
  const Index most = even_block(p.width, kPanelColumns, 1), each = p.outputs * kPositions;
  S *panels = scratch, *cotangents = panels + kPanelColumns * kPositions;
  S* totals = cotangents + kPanelRows * each;
  for (Index end; start < stop; start = end) {
    end = smaller(stop, (start / p.height + 1) * p.height);
    const Index position = start / p.height * group, count = smaller(group, all - position);
    const Index padded = block_count(count, kLanes<S>) * kLanes<S>, top = start % p.height;
    for (Index first = 0; first < p.width && count > 0; first += most) {
      const Index depth = smaller(most, p.width - first);
      pack_panels(p.right + position * p.width + first, Index(1), p.width, depth, count, panels);
      for (Index j = 0; j < p.samples * each; j += kLanes<S>) store(totals + j, Vector<S>{});
      in_blocks<kPanelRows>(top, top + end - start, [&](Index row, auto tall) {
        constexpr int kRows = decltype(tall)::value;
        for (Index c = 0; c < p.outputs; ++c) {
          pack(p.left + c * p.output_stride + position * p.height + row, 1, p.height, kRows, count,
               cotangents + c * kPanelRows * kPositions, padded, kPositions);
        }
        for (Index t = 0; t < p.samples; ++t) {
          const S* rows = p.weights + t * p.sample_stride + row * p.row_stride + first;
          const S* next = t + 1 < p.samples ? rows + p.sample_stride : rows;
          for (Index k = 0; k < depth; k += kLineBytes / sizeof(S)) {
            FASTLIN_UNROLL
            for (int i = 0; i < kRows; ++i) __builtin_prefetch(next + i * p.row_stride + k, 0, 2);
          }
          for_each_panel<S>(count, [&](Index j, auto wide) {
            contract_block<S, kRows, decltype(wide)::value>(rows, p.row_stride, panels + j * depth,
                                                            depth, cotangents + j, p.outputs,
                                                            totals + t * each + j);
          });
        }
      });
      for (Index t = 0; t < p.samples; ++t) {
        for (Index j = 0, n = position / p.positions; j < count; ++n) {
          const Index last = smaller(count, (n + 1) * p.positions - position);
          for (Index c = 0; c < p.outputs; ++c) {
            double sum = 0;
            for (Index at = j; at < last; ++at) sum += totals[t * each + c * kPositions + at];
            sums[(t * p.examples + n) * p.outputs + c] += sum;
          }
          j = last;
        }
      }
    }
  }
}

}  // namespace
}  // namespace fastlin
