// Tangents and cotangents of average pooling, on arrays (B, K, H, W). The B = T N images stand in
// for samples. Packs run along the channels.
#pragma once

#include "reduce.cuh"
#include "samples.cuh"

namespace fastlin {
namespace {

// A pack of one image, taken in the order of memory.
struct Pixel {
  Index k, y, x;
  bool live;

  __device__ Pixel(Index item, const Array& shape, int width, bool channels_last) {
    const Index packs = shape.size[1] / width, area = shape.size[2] * shape.size[3];
    const Index place = channels_last ? item / packs : item % area;
    k = (channels_last ? item % packs : item / area) * width;
    y = place / shape.size[3];
    x = place % shape.size[3];
    live = item < packs * area;
  }
};

// The inputs that one window covers along an axis, and how many it counts in its divisor.
struct Cover {
  Index begin, end, counted;

  __device__ Cover(const Window& window, int axis, Index output, Index inputs) {
    const Index start = output * window.stride[axis] - window.padding[axis];
    const Index stop = start + window.size[axis], limit = inputs + window.padding[axis];
    begin = start > 0 ? start : 0;
    end = stop < inputs ? stop : inputs;
    counted = window.count_padding ? (stop < limit ? stop : limit) - start : end - begin;
  }
};

// The windows that cover one input along an axis.
struct Covering {
  Index begin, end;

  __device__ Covering(const Window& window, int axis, Index input, Index outputs) {
    const Index padded = input + window.padding[axis], stop = padded / window.stride[axis] + 1;
    begin = padded < window.size[axis] ? 0 : (padded - window.size[axis]) / window.stride[axis] + 1;
    end = stop < outputs ? stop : outputs;
  }
};

template <class S>
__device__ __forceinline__ S cell_weight(const Window& window, const Cover& rows,
                                         const Cover& columns) {
  return S(1) / S(window.divisor ? window.divisor : rows.counted * columns.counted);
}

// An item is a row of the block. Rows wider than one thread, for scalars only, share its window.
template <class P>
__global__ void __launch_bounds__(kThreads)
    avg_pool_jvp_kernel(Array out, Array t, Window window, bool channels_last, Index length) {
  using T = typename P::Value;
  const Pixel pixel(Index{blockIdx.x} * blockDim.y + threadIdx.y, out, P::width, channels_last);
  const Cover rows(window, 0, pixel.live ? pixel.y : 0, t.size[2]);
  const Cover columns(window, 1, pixel.x, t.size[3]);
  const auto weight = cell_weight<typename P::Sum>(window, rows, columns);
  const Cursor first(threadIdx.x, blockDim.x, columns.end - columns.begin);
  const Index height = pixel.live ? rows.end - rows.begin : 0;
  const Chunk images(out.size[0], length);
  for (Index b = images.begin; b < images.end; b += kSamplesInFlight<P>) {
    SampleSums<P> total(images.end - b);
    for (Cursor at = first; at.major < height; at.advance()) {
      total.add(address<T>(t, b, pixel.k, rows.begin + at.major, columns.begin + at.minor),
                t.stride[0], weight);
    }
    if constexpr (P::width == 1) sum_along_x(total.sums);
    if (pixel.live && threadIdx.x == 0) {
      total.store(address<T>(out, b, pixel.k, pixel.y, pixel.x), out.stride[0]);
    }
  }
}

template <class P>
__global__ void __launch_bounds__(kThreads)
    avg_pool_vjp_kernel(Array out, Array g, Window window, bool channels_last, Index length) {
  using T = typename P::Value;
  const Pixel pixel(thread_item(), out, P::width, channels_last);
  if (!pixel.live) return;
  const Covering down(window, 0, pixel.y, g.size[2]), across(window, 1, pixel.x, g.size[3]);
  const Chunk images(out.size[0], length);
  for (Index b = images.begin; b < images.end; b += kSamplesInFlight<P>) {
    SampleSums<P> total(images.end - b);
    for (Index y = down.begin; y < down.end; ++y) {
      const Cover rows(window, 0, y, out.size[2]);
#pragma unroll 1
      for (Index x = across.begin; x < across.end; ++x) {
        const Cover columns(window, 1, x, out.size[3]);
        total.add(address<T>(g, b, pixel.k, y, x), g.stride[0],
                  cell_weight<typename P::Sum>(window, rows, columns));
      }
    }
    total.store(address<T>(out, b, pixel.k, pixel.y, pixel.x), out.stride[0]);
  }
}

}  // namespace
}  // namespace fastlin
