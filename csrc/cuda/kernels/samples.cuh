// The sweep of kernels that need no sum across threads. A thread takes one item (grid x), reads its
// primal or works out its indices once, and applies that to a chunk of the samples (grid y).
#pragma once

#include "chunk.cuh"

namespace fastlin {

// The samples whose loads a thread issues before it waits for the first.
template <class P>
constexpr int kSamplesInFlight = P::width == 1 ? 8 : 4;

__device__ __forceinline__ Index thread_item() {
  return Index{blockIdx.x} * kThreads + threadIdx.x;
}

// Calls write(t, read(t)) for this block's samples.
template <class P, class Read, class Write>
__device__ __forceinline__ void map_samples(Index samples, Index length, Read read, Write write) {
  const Chunk chunk(samples, length);
  for (Index first = chunk.begin; first < chunk.end; first += kSamplesInFlight<P>) {
    P values[kSamplesInFlight<P>] = {};
#pragma unroll
    for (int i = 0; i < kSamplesInFlight<P>; ++i) {
      if (first + i < chunk.end) values[i] = read(first + i);
    }
#pragma unroll
    for (int i = 0; i < kSamplesInFlight<P>; ++i) {
      if (first + i < chunk.end) write(first + i, values[i]);
    }
  }
}

// Weighted sums of the same entries in each of several consecutive samples.
template <class P>
struct SampleSums {
  using Value = typename P::Value;
  static constexpr int most = kSamplesInFlight<P>;

  typename P::Sum sums[most * P::width] = {};
  int count;

  __device__ explicit SampleSums(Index left) : count(left < most ? static_cast<int>(left) : most) {}

  // `first` points into the first of the samples, and `stride` separates them.
  __device__ __forceinline__ void add(const Value* first, Index stride, typename P::Sum weight) {
    P values[most] = {};
#pragma unroll
    for (int i = 0; i < most; ++i) {
      if (i < count) values[i] = *reinterpret_cast<const P*>(first + i * stride);
    }
#pragma unroll
    for (int n = 0; n < most * P::width; ++n) {
      sums[n] += weight * values[n / P::width][n % P::width];
    }
  }

  __device__ __forceinline__ void store(Value* first, Index stride) const {
#pragma unroll
    for (int i = 0; i < most; ++i) {
      if (i >= count) continue;
      P result;
#pragma unroll
      for (int j = 0; j < P::width; ++j) result.set(j, sums[i * P::width + j]);
      store_whole(reinterpret_cast<P*>(first + i * stride), result);
    }
  }
};

}  // namespace fastlin
