// The sweep of layer norm and softmax: two sums over a row, then a result for each of its entries.
//
// A block takes one sample (grid x) and a chunk of rows (grid y), blockDim.y rows at a time. Blocks
// that start together are the samples of one chunk, so they share its primal through the L2 cache.
#pragma once

#include "chunk.cuh"
#include "reduce.cuh"

namespace fastlin {
namespace {

// The packs of a row that a thread holds in registers. A row of up to blockDim.x times as many is
// read once; a longer one is swept in tiles.
template <class P>
constexpr int kHeld = P::width == 8 ? 2 : 4;

// Calls tally(slot, column, x, primal, sums) on each pack of a row, adds up the sums, and stores
// emit(column, x, primal, sums). Columns count packs, and `slot` is a constant below kHeld.
// Threads without a row take part with `packs` = 0.
template <class P, class Tally, class Emit>
__device__ __forceinline__ void sweep_row(P* out, const P* x, const P* primal, Index packs,
                                          Tally tally, Emit emit) {
  const int lanes = blockDim.x, tile = lanes * kHeld<P>;
  P xs[kHeld<P>] = {}, primals[kHeld<P>] = {};
  Index start = 0;
  const auto each_slot = [&](auto visit) {
#pragma unroll
    for (int slot = 0; slot < kHeld<P>; ++slot) {
      const Index column = start + (threadIdx.x + slot * lanes);
      if (column < packs) visit(slot, column);
    }
  };
  const auto load = [&](int slot, Index column) {
    xs[slot] = x[column];
    primals[slot] = primal[column];
  };

  typename P::Sum sums[2] = {};
  for (;; start += tile) {
    each_slot(load);
    each_slot([&](int slot, Index column) { tally(slot, column, xs[slot], primals[slot], sums); });
    if (start + tile >= packs) break;
  }
  sum_along_x(sums);
  // Backwards: the last tile is still in registers, and those before it are the likeliest cached.
  for (;;) {
    each_slot(
        [&](int slot, Index column) { out[column] = emit(column, xs[slot], primals[slot], sums); });
    if (start == 0) break;
    start -= tile;
    each_slot(load);
  }
}

// Calls visit(row, packs) on this thread's rows of `t` (T, R, D), as often in every thread.
template <class P, class Visit>
__device__ __forceinline__ void each_row(const Array& t, Index length, Visit visit) {
  const Chunk rows(t.size[1], length);
  for (Index first = rows.begin; first < rows.end; first += blockDim.y) {
    const bool live = first + threadIdx.y < rows.end;
    visit(live ? first + threadIdx.y : first, live ? t.size[2] / P::width : 0);
  }
}

// The tally whose sums are those of x times the primal, and of x.
struct PlainTally {
  template <class P>
  __device__ void operator()(int, Index, const P& x, const P& primal,
                             typename P::Sum (&sums)[2]) const {
#pragma unroll
    for (int j = 0; j < P::width; ++j) {
      sums[0] += x[j] * primal[j];
      sums[1] += x[j];
    }
  }
};

}  // namespace
}  // namespace fastlin
