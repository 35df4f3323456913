// Tangents and cotangents of batch norm, on arrays (T, N, K, S).
//
// A block takes one sample and a tile of channels (grid x), and a chunk of the N S cells (grid y).
// With `Last`, for channels-last arrays, packs and threadIdx.x run along the channels, at most a
// warp wide, and threadIdx.y along the cells; otherwise they swap. Blocks that start together are
// the samples of one tile and chunk, so they share its primal through the L2 cache.
#pragma once

#include "chunk.cuh"
#include "reduce.cuh"

namespace fastlin {
namespace {

constexpr int kCellsInFlight = 4;

template <class P, bool Last>
struct ChannelThread {
  static constexpr int channels = Last ? P::width : 1;  // in a pack
  static constexpr int cells = Last ? 1 : P::width;

  Index sample;
  Index channel;  // the first of them
  bool live;

  __device__ explicit ChannelThread(const Array& shape) {
    const unsigned samples = static_cast<unsigned>(shape.size[0]);
    const Index tile = blockIdx.x / samples;
    sample = blockIdx.x % samples;
    channel = Last ? (tile * blockDim.x + threadIdx.x) * channels : tile * blockDim.y + threadIdx.y;
    live = channel < shape.size[2];
  }

  // Fills `values` with the N coefficients that compute(channel, result) gives each channel of
  // this thread. Where a pack has several, the block shares the work, so that no thread waits for
  // more than one channel's loads. Every thread of the block must call it, once.
  template <class S, int N, class Compute>
  __device__ __forceinline__ void coefficients(const Array& shape, S (&values)[channels][N],
                                               Compute compute) const {
    if constexpr (channels == 1) {
      if (live) compute(channel, values[0]);
    } else {
      __shared__ S tile[kWarp * channels][N];
      const unsigned mine = threadIdx.y * blockDim.x + threadIdx.x, first = threadIdx.x * channels;
      const Index k = channel - first + mine;
      if (mine < blockDim.x * channels && k < shape.size[2]) compute(k, tile[mine]);
      __syncthreads();
      if (!live) return;
#pragma unroll
      for (int n = 0; n < channels * N; ++n) values[n / N][n % N] = tile[first + n / N][n % N];
    }
  }

  // Stores map(x, unit) for each of this thread's packs. An absent input reads as zero, and an
  // absent `out` is not written.
  template <class Map>
  __device__ __forceinline__ void sweep(const Array& shape, const Array& out, const Array& x,
                                        const Array& unit, Index length, Map map) const {
    const int lanes = Last ? blockDim.y : blockDim.x;
    const Index per_example = shape.size[3] / cells;
    const Chunk chunk(shape.size[1] * per_example, length);
    Index cell = chunk.begin + (Last ? threadIdx.y : threadIdx.x);
    Cursor at(cell, lanes, per_example);
    for (; cell < chunk.end; cell += kCellsInFlight * lanes) {
      P xs[kCellsInFlight] = {}, units[kCellsInFlight] = {};
      P* targets[kCellsInFlight] = {};
#pragma unroll
      for (int i = 0; i < kCellsInFlight; ++i, at.advance()) {
        if (cell + i * lanes >= chunk.end) continue;
        const Index n = at.major, s = at.minor * cells;
        if (x.data) xs[i] = *pack_at<P>(x, sample, n, channel, s);
        if (unit.data) units[i] = *pack_at<P>(unit, 0, n, channel, s);
        if (out.data) targets[i] = pack_at<P>(out, sample, n, channel, s);
      }
#pragma unroll
      for (int i = 0; i < kCellsInFlight; ++i) {
        if (cell + i * lanes >= chunk.end) continue;
        const P result = map(xs[i], units[i]);
        if (out.data) *targets[i] = result;
      }
    }
  }
};

// Writes each block's sums of x unit and of x to `partials` (T, chunks, 2, K). If `scaled` is
// present it receives x rstd weight, the whole cotangent under running statistics.
template <class P, bool Last>
__global__ void __launch_bounds__(kThreads)
    channel_sums_kernel(Array partials, Array scaled, Array x, Array unit, Array rstd, Array weight,
                        Index length) {
  using S = typename P::Sum;
  constexpr int channels = ChannelThread<P, Last>::channels;
  const ChannelThread<P, Last> thread(x);
  S sums[2 * channels] = {}, gain[channels][1] = {};
  if (scaled.data) {
    thread.coefficients(x, gain, [&](Index k, S* result) {
      result[0] = value_or<P>(1, rstd, k) * value_or<P>(1, weight, k);
    });
  }
  if (thread.live) {
    thread.sweep(x, scaled, x, unit, length, [&](const P& value, const P& u) {
      P result;
#pragma unroll
      for (int j = 0; j < P::width; ++j) {
        const int c = j % channels;
        sums[c] += value[j] * u[j];
        sums[channels + c] += value[j];
        result.set(j, value[j] * gain[c][0]);
      }
      return result;
    });
  }
  if constexpr (Last) {
    sum_along_y(sums);
  } else {
    sum_along_x(sums);
  }
  if (!thread.live || (Last ? threadIdx.y : threadIdx.x) > 0) return;
#pragma unroll
  for (int n = 0; n < 2 * channels; ++n) {
    address<S>(partials, thread.sample, blockIdx.y, n / channels, thread.channel)[n % channels] =
        sums[n];
  }
}

// out = rstd weight (x - unit mean(x unit) - mean(x)) + unit dw + db, with the means taken from
// `totals` (T, 2, K). Any input may be absent.
template <class P, bool Last>
__global__ void __launch_bounds__(kThreads)
    channel_affine_kernel(Array out, Array x, Array unit, Array totals, Array dw, Array db,
                          Array rstd, Array weight, Index length) {
  using S = typename P::Sum;
  constexpr int channels = ChannelThread<P, Last>::channels;
  const ChannelThread<P, Last> thread(out);
  S factors[channels][3];  // of x, of unit and of one
  thread.coefficients(out, factors, [&](Index k, S* result) {
    const Index t = thread.sample;
    const S gain = value_or<P>(1, rstd, k) * value_or<P>(1, weight, k);
    S slope = value_or<P>(0, dw, t, k), shift = value_or<P>(0, db, t, k);
    if (totals.data) {
      const S share = gain / S(out.size[1] * out.size[3]);
      slope -= share * *address<S>(totals, t, 0, k);
      shift -= share * *address<S>(totals, t, 1, k);
    }
    result[0] = gain, result[1] = slope, result[2] = shift;
  });
  if (!thread.live) return;
  thread.sweep(out, out, x, unit, length, [&](const P& value, const P& u) {
    P result;
#pragma unroll
    for (int j = 0; j < P::width; ++j) {
      const S* factor = factors[j % channels];
      result.set(j, value[j] * factor[0] + (u[j] * factor[1] + factor[2]));
    }
    return result;
  });
}

}  // namespace
}  // namespace fastlin
