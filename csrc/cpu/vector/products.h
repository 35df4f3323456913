// Dot products of a few long rows with a few others.
#pragma once

#include "prefetch.h"

namespace fastlin {
namespace {

// The sums, one vector of each right row and one of a left row must fit in the registers.
constexpr int kLeftAtOnce = 5, kRightAtOnce = kRegisters == 32 ? 4 : 2;

template <class S, int L, int R>
__attribute__((noinline)) Prefetcher product_block(Matrix<const S> left, Matrix<const S> right,
                                                   Index columns, Matrix<double> sums,
                                                   Prefetcher prefetcher) {
  Vector<S> total[L][R] = {};
  for (Index j = 0; j < columns; j += kLanes<S>) {
    prefetcher.tick();
    Vector<S> y[R];
    FASTLIN_UNROLL
    for (int r = 0; r < R; ++r) y[r] = load(right.data + r * right.stride + j);
    FASTLIN_UNROLL
    for (int l = 0; l < L; ++l) {
      const Vector<S> x = load(left.data + l * left.stride + j);
      FASTLIN_UNROLL
      for (int r = 0; r < R; ++r) total[l][r] += x * y[r];
    }
  }
  FASTLIN_UNROLL
  for (int l = 0; l < L; ++l) {
    FASTLIN_UNROLL
    for (int r = 0; r < R; ++r) sums.data[l * sums.stride + r] += sum_lanes<S>(total[l][r]);
  }
  return prefetcher;
}

// sums += left J', for `count` left rows. With `lower`, blocks past the diagonal are left out.
template <class S>
void add_products(Matrix<const S> left, Index count, const Tile<S>& tile, bool lower, double* sums,
                  Prefetcher& prefetcher) {
  const Matrix<const S> right = tile.rows;
  in_blocks<kLeftAtOnce>(0, count, [&](Index l, auto lefts) {
    constexpr int L = decltype(lefts)::value;
    in_blocks<kRightAtOnce>(0, lower ? l + L : tile.row_count, [&](Index r, auto rights) {
      prefetcher = product_block<S, L, decltype(rights)::value>(
          {left.data + l * left.stride, left.stride}, {right.data + r * right.stride, right.stride},
          tile.columns, {sums + l * tile.row_count + r, tile.row_count}, prefetcher);
    });
  });
}

template <class S>
void products(const Tile<S>& tile, double* sums) {
  const Index T = tile.samples, M = tile.row_count;
  Index blocks = block_count(T, kLeftAtOnce);
  if (tile.velocity.data) blocks = 2 * blocks + block_count(M, kLeftAtOnce) / 2;
  Prefetcher prefetcher(tile.upcoming,
                        blocks * block_count(M, kRightAtOnce) * (tile.columns / kLanes<S>));
  add_products({tile.offsets.data, tile.offsets.stride}, T, tile, false, sums, prefetcher);
  if (!tile.velocity.data) return;
  add_products({tile.velocity.data, tile.velocity.stride}, T, tile, false, sums + T * M,
               prefetcher);
  add_products(tile.rows, M, tile, true, sums + 2 * T * M, prefetcher);
}

}  // namespace
}  // namespace fastlin
