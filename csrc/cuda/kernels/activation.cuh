// Products with the derivative of an entrywise function.
#pragma once

#include "samples.cuh"

namespace fastlin {
namespace {

// `out` and `t` are (outer, T, inner), and `slope` is (outer, 1, inner).
template <class P>
__global__ void __launch_bounds__(kThreads)
    activation_kernel(Array out, Array t, Array slope, Index length) {
  const Index first = thread_item() * P::width;
  const Index outer = first / t.size[2], inner = first % t.size[2];
  if (outer >= t.size[0]) return;
  const P factor = *pack_at<P>(slope, outer, 0, inner);
  map_samples<P>(
      t.size[1], length, [&](Index sample) { return *pack_at<P>(t, outer, sample, inner); },
      [&](Index sample, const P& value) {
        P result;
#pragma unroll
        for (int j = 0; j < P::width; ++j) result.set(j, value[j] * factor[j]);
        *pack_at<P>(out, outer, sample, inner) = result;
      });
}

}  // namespace
}  // namespace fastlin
