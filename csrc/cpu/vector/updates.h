// Updates of the state by combinations of rows. Each entry of the state is read and written once.
#pragma once

#include "prefetch.h"

namespace fastlin {
namespace {

enum class Rule { kAccumulate, kStep, kBlock };

constexpr int kVectorsAtOnce = kRegisters == 32 ? 4 : 2;

// Updates T samples from sample `first`.
template <class S, Rule rule, int T>
__attribute__((noinline)) Prefetcher update_block(const Tile<S> tile, const Update<S> update,
                                                  Index first, Prefetcher prefetcher) {
  constexpr int N = kVectorsAtOnce;
  const Index count = tile.row_count;
  for (Index j = 0; j < tile.columns; j += N * kLanes<S>) {
    Vector<S> one[T][N] = {}, two[T][N] = {};
    for (Index m = 0; m < count; ++m) {
      prefetcher.tick();
      Vector<S> row[N];
      FASTLIN_UNROLL
      for (int n = 0; n < N; ++n) {
        row[n] = load(tile.rows.data + m * tile.rows.stride + j + n * kLanes<S>);
      }
      FASTLIN_UNROLL
      for (int t = 0; t < T; ++t) {
        const Index at = (first + t) * count + m;
        FASTLIN_UNROLL
        for (int n = 0; n < N; ++n) {
          one[t][n] += update.first[at] * row[n];
          if constexpr (rule == Rule::kBlock) two[t][n] += update.second[at] * row[n];
        }
      }
    }
    FASTLIN_UNROLL
    for (int t = 0; t < T; ++t) {
      FASTLIN_UNROLL
      for (int n = 0; n < N; ++n) {
        const Index column = j + n * kLanes<S>;
        S* d = tile.offsets.data + (first + t) * tile.offsets.stride + column;
        if constexpr (rule == Rule::kAccumulate) {
          store(d, load(d) + one[t][n]);
        } else {
          S* w = tile.velocity.data + (first + t) * tile.velocity.stride + column;
          const Vector<S> velocity = load(w);
          if constexpr (rule == Rule::kStep) {
            const Vector<S> stepped = velocity + one[t][n];
            store(d, load(d) + update.a * stepped);
            store(w, update.b * stepped);
          } else {
            store(d, load(d) + (update.a * velocity + one[t][n]));
            store(w, update.b * velocity + two[t][n]);
          }
        }
      }
    }
  }
  return prefetcher;
}

template <class S, Rule rule>
void update_tile(const Tile<S>& tile, const Update<S>& update) {
  constexpr int kSamplesAtOnce = rule == Rule::kBlock ? 3 : 5;
  const Index strips = tile.columns / (kVectorsAtOnce * kLanes<S>);
  Prefetcher prefetcher(tile.upcoming,
                        block_count(tile.samples, kSamplesAtOnce) * strips * tile.row_count);
  in_blocks<kSamplesAtOnce>(0, tile.samples, [&](Index first, auto samples) {
    prefetcher = update_block<S, rule, decltype(samples)::value>(tile, update, first, prefetcher);
  });
}

template <class S>
void advance(const Tile<S>& tile, const Update<S>& update) {
  const S a = update.a, b = update.b;
  const Index columns = tile.columns;
  for (Index t = 0; t < tile.samples; ++t) {
    S* d = tile.offsets.data + t * tile.offsets.stride;
    S* w = tile.velocity.data + t * tile.velocity.stride;
    for (Index group = 0; group < columns; group += kGroup) {
      // Most of a large table has never been looked up, and so has no velocity.
      if (w[group] == 0 && is_zero(w + group, kGroup, 1)) continue;
      FASTLIN_UNROLL for (Index j = group; j < group + kGroup; j += kLanes<S>) {
        const Vector<S> velocity = load(w + j);
        store(d + j, load(d + j) + a * velocity);
        store(w + j, b * velocity);
      }
    }
  }
}

}  // namespace
}  // namespace fastlin
