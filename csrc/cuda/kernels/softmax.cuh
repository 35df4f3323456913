// Products with the Jacobians of softmax and log-softmax.
#pragma once

#include "row.cuh"

namespace fastlin {
namespace {

template <class P>
__global__ void __launch_bounds__(kThreads)
    softmax_kernel(Array out, Array t, Array probs, bool log, bool transposed, Index length) {
  using S = typename P::Sum;
  const Index sample = blockIdx.x;
  const auto emit = [&](Index, const P& x, const P& p, const S(&sums)[2]) {
    P result;
#pragma unroll
    for (int j = 0; j < P::width; ++j) {
      const S centred = x[j] - (log && transposed ? p[j] * sums[1] : sums[0]);
      result.set(j, log ? centred : centred * p[j]);
    }
    return result;
  };
  each_row<P>(t, length, [&](Index row, Index packs) {
    sweep_row(pack_at<P>(out, sample, row), pack_at<P>(t, sample, row), pack_at<P>(probs, row),
              packs, PlainTally{}, emit);
  });
}

}  // namespace
}  // namespace fastlin
