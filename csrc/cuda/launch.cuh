// The choice of a kernel's instance and grid, and its checked launch.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "check.h"
#include "kernels/pack.cuh"
#include "queue.h"

namespace fastlin {

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

// The least power of two that reaches `count`, up to `most`.
constexpr int lanes_for(Index count, int most) {
  int lanes = 1;
  while (lanes < count && lanes < most) lanes *= 2;
  return lanes;
}

// The length of the chunks to cut `work` into, a multiple of `step`, when each chunk occupies
// `blocks` blocks. A processor holds at most 8 blocks, so 16 for each makes two waves or more.
inline Index chunk_length(const Queue& queue, Index work, Index step, Index blocks) {
  const Index chunks = ceil_div(Index{16} * queue.processors, blocks);
  return ceil_div(ceil_div(work, chunks), step) * step;
}

// Blocks of kThreads threads, `lanes` wide.
struct Grid {
  Index x;
  Index y;
  int lanes;
};

template <class... Parameters, class... Arguments>
void launch(const Queue& queue, const char* name, void (*kernel)(Parameters...), Grid grid,
            const Arguments&... arguments) {
  if (grid.x > 0x7fffffff || grid.y > 0xffff) check(cudaErrorInvalidConfiguration, name);
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(static_cast<unsigned>(grid.x), static_cast<unsigned>(grid.y));
  config.blockDim = dim3(grid.lanes, kThreads / grid.lanes);
  config.stream = reinterpret_cast<cudaStream_t>(queue.stream);
  check(cudaLaunchKernelEx(&config, kernel, arguments...), name);
}

// A contiguous scratch array.
template <class T>
Array scratch(const Queue& queue, Index a, Index b, Index c = 1, Index d = 1) {
  const auto address = queue.allocate(a * b * c * d * static_cast<Index>(sizeof(T)));
  return {reinterpret_cast<void*>(address), {a, b, c, d}, {b * c * d, c * d, d, 1}};
}

// Calls `run` with a one-element pack of the queue's dtype.
template <class Run>
void with_scalars(const Queue& queue, Run run) {
  switch (queue.dtype) {
    case Dtype::float32:
      return run(Pack<float, 1>{});
    case Dtype::float64:
      return run(Pack<double, 1>{});
    case Dtype::bfloat16:
      return run(Pack<__nv_bfloat16, 1>{});
  }
}

// An array and the axis along which a kernel would read or write it in packs.
struct Along {
  const Array& array;
  int axis;

  bool packs_by(int width) const {
    if (!array.data) return true;
    if (reinterpret_cast<std::uintptr_t>(array.data) % kPackBytes) return false;
    for (int other = 0; other < 4; ++other) {
      if (other != axis && array.stride[other] % width) return false;
    }
    return array.stride[axis] == 1 && array.size[axis] % width == 0;
  }
};

// Calls `run` with a full pack of the queue's dtype if every operand allows it, or else a scalar.
template <class Run>
void with_packs(const Queue& queue, std::initializer_list<Along> operands, Run run) {
  with_scalars(queue, [&](auto scalar) {
    using Full = FullPack<typename decltype(scalar)::Value>;
    for (const Along& operand : operands) {
      if (!operand.packs_by(Full::width)) return run(scalar);
    }
    run(Full{});
  });
}

}  // namespace fastlin
