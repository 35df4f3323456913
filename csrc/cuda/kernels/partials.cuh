// The last stage of a sum over rows or pixels. It adds in a fixed order, so results repeat exactly.
#pragma once

#include "reduce.cuh"

namespace fastlin {
namespace {

// Sums `partials` (T, chunks, 2, K) over its chunks into any of `totals` (T, 2, K), which is of the
// summing type, and `first` and `second` (T, K), which are of the working type.
template <class P>
__global__ void __launch_bounds__(kThreads)
    add_partials_kernel(Array totals, Array first, Array second, Array partials) {
  using S = typename P::Sum;
  const Index item = Index{blockIdx.x} * blockDim.x + threadIdx.x;
  const Index sample = item / partials.size[3], channel = item % partials.size[3];
  const bool live = sample < partials.size[0];
  S sums[2] = {};
#pragma unroll 4
  for (Index chunk = threadIdx.y; live && chunk < partials.size[1]; chunk += blockDim.y) {
    sums[0] += *address<S>(partials, sample, chunk, 0, channel);
    sums[1] += *address<S>(partials, sample, chunk, 1, channel);
  }
  sum_along_y(sums);
  if (!live || threadIdx.y > 0) return;
  if (totals.data) {
    *address<S>(totals, sample, 0, channel) = sums[0];
    *address<S>(totals, sample, 1, channel) = sums[1];
  }
  if (first.data) pack_at<P>(first, sample, channel)->set(0, sums[0]);
  if (second.data) pack_at<P>(second, sample, channel)->set(0, sums[1]);
}

}  // namespace
}  // namespace fastlin
