// Sums across a block whose sides are powers of two. Every thread of the block must call them.
//
// Kernels and shared arrays are kept in unnamed namespaces: AddressSanitizer guards only arrays
// with internal linkage when the tests run this source on a CPU.
#pragma once

#include "pack.cuh"

namespace fastlin {
namespace {

// Sums along x. Every thread gets its row's totals.
template <class S, int N>
__device__ __forceinline__ void sum_along_x(S (&values)[N]) {
  const int lanes = blockDim.x;
  for (int gap = (lanes < kWarp ? lanes : kWarp) / 2; gap > 0; gap /= 2) {
#pragma unroll
    for (int n = 0; n < N; ++n) values[n] += __shfl_xor_sync(0xffffffffu, values[n], gap);
  }
  if (lanes <= kWarp) return;

  __shared__ S totals[N][kThreads / kWarp];
  const int warps = lanes / kWarp, first = threadIdx.y * warps;
  __syncthreads();  // the previous call's totals have been read
  if (threadIdx.x % kWarp == 0) {
#pragma unroll
    for (int n = 0; n < N; ++n) totals[n][first + threadIdx.x / kWarp] = values[n];
  }
  __syncthreads();
#pragma unroll
  for (int n = 0; n < N; ++n) values[n] = totals[n][first];
#pragma unroll 1
  for (int warp = 1; warp < warps; ++warp) {
#pragma unroll
    for (int n = 0; n < N; ++n) values[n] += totals[n][first + warp];
  }
}

// Sums along y. The threads with y = 0 get the totals.
template <class S, int N>
__device__ __forceinline__ void sum_along_y(S (&values)[N]) {
  __shared__ S cells[N][kThreads];
  const unsigned y = threadIdx.y, thread = y * blockDim.x + threadIdx.x;
  __syncthreads();  // the previous call's cells have been read
  for (unsigned half = blockDim.y / 2; half > 0; half /= 2) {
    if (y >= half && y < 2 * half) {
#pragma unroll
      for (int n = 0; n < N; ++n) cells[n][thread] = values[n];
    }
    __syncthreads();  // each round writes rows that no earlier round reads
    if (y < half) {
#pragma unroll
      for (int n = 0; n < N; ++n) values[n] += cells[n][thread + half * blockDim.x];
    }
  }
}

}  // namespace
}  // namespace fastlin
