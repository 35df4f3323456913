// Tangents and cotangents of layer and RMS norm.
#pragma once

#include "row.cuh"

namespace fastlin {
namespace {

// A pack of one row of a parameter, or `absent` throughout if there is no such parameter.
template <class P>
__device__ __forceinline__ P parameter(const Array& a, Index row, Index column,
                                       typename P::Sum absent) {
  P result;
#pragma unroll
  for (int j = 0; j < P::width; ++j) result.set(j, absent);
  if (a.data) result = pack_at<P>(a, row)[column];
  return result;
}

template <class P>
__global__ void __launch_bounds__(kThreads)
    layer_norm_jvp_kernel(Array out, Array dx, Array dw, Array db, Array unit, Array rstd,
                          Array weight, bool centred, Index length) {
  using S = typename P::Sum;
  const Index sample = blockIdx.x;
  const S share = S(1) / S(dx.size[2]);
  each_row<P>(dx, length, [&](Index row, Index packs) {
    const S scale = value_or<P>(1, rstd, row);
    const auto emit = [&](Index column, const P& x, const P& u, const S(&sums)[2]) {
      const P w = parameter<P>(weight, 0, column, 1);
      const P slope = parameter<P>(dw, sample, column, 0);
      const P shift = parameter<P>(db, sample, column, 0);
      const S along = sums[0] * share, mean = centred ? sums[1] * share : 0;
      P result;
#pragma unroll
      for (int j = 0; j < P::width; ++j) {
        result.set(j, (x[j] - u[j] * along - mean) * (scale * w[j]) + u[j] * slope[j] + shift[j]);
      }
      return result;
    };
    sweep_row(pack_at<P>(out, sample, row), pack_at<P>(dx, sample, row), pack_at<P>(unit, row),
              packs, PlainTally{}, emit);
  });
}

// With `Parameters`, also writes each block's sums of g unit and of g over its rows to `partials`
// (T, chunks, 2, D). That needs rows of one tile.
template <class P, bool Parameters>
__global__ void __launch_bounds__(kThreads)
    layer_norm_vjp_kernel(Array dx, Array partials, Array g, Array unit, Array rstd, Array weight,
                          bool centred, Index length) {
  using S = typename P::Sum;
  constexpr int width = P::width;
  const Index sample = blockIdx.x;
  const S share = S(1) / S(g.size[2]);
  S columns[kHeld<P>][2 * width] = {};

  const auto tally = [&](int slot, Index column, const P& x, const P& u, S(&sums)[2]) {
    const P w = parameter<P>(weight, 0, column, 1);
#pragma unroll
    for (int j = 0; j < width; ++j) {
      sums[0] += x[j] * w[j] * u[j];
      sums[1] += x[j] * w[j];
      if (Parameters) {
        columns[slot][j] += x[j] * u[j];
        columns[slot][width + j] += x[j];
      }
    }
  };
  each_row<P>(g, length, [&](Index row, Index packs) {
    const S scale = value_or<P>(1, rstd, row);
    const auto emit = [&](Index column, const P& x, const P& u, const S(&sums)[2]) {
      const P w = parameter<P>(weight, 0, column, 1);
      const S along = sums[0] * share, mean = centred ? sums[1] * share : 0;
      P result;
#pragma unroll
      for (int j = 0; j < width; ++j) result.set(j, (x[j] * w[j] - u[j] * along - mean) * scale);
      return result;
    };
    sweep_row(pack_at<P>(dx, sample, row), pack_at<P>(g, sample, row), pack_at<P>(unit, row), packs,
              tally, emit);
  });

  if constexpr (Parameters) {
#pragma unroll
    for (int slot = 0; slot < kHeld<P>; ++slot) {
      sum_along_y(columns[slot]);
      const Index first = Index{threadIdx.x + slot * blockDim.x} * width;
      if (threadIdx.y > 0 || first >= g.size[2]) continue;
#pragma unroll
      for (int n = 0; n < 2 * width; ++n) {
        address<S>(partials, sample, blockIdx.y, n / width, first)[n % width] = columns[slot][n];
      }
    }
  }
}

}  // namespace
}  // namespace fastlin
