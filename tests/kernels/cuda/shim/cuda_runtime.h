// Stands in for the CUDA runtime, so that kernels and their launchers build for a CPU unchanged.
// A launch runs to its end before it returns; fibers.cpp says how.
#pragma once

#include <cstddef>
#include <cstring>
#include <functional>

#define CUDART_VERSION 0
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

inline void __stwb(uint4* address, uint4 value) { *address = value; }

extern dim3 gridDim, blockDim, blockIdx, threadIdx;

enum cudaError_t {
  cudaSuccess,
  cudaErrorInvalidConfiguration,
  cudaErrorInvalidDevice,
  cudaErrorInvalidResourceHandle,
  cudaErrorLaunchFailure,
  shimErrorDivergence,
};
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount };
using cudaStream_t = struct Stream*;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

// Device d has d + 1 processors, which sets how finely the launchers cut their work. Its one stream
// is number 1000 + d, so work sent to the default stream or to another device is refused.
cudaError_t cudaGetDeviceCount(int* count);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int device);
cudaError_t cudaMemsetAsync(void* data, int byte, std::size_t size, cudaStream_t stream);
const char* cudaGetErrorString(cudaError_t status);

namespace shim {
cudaError_t run(const cudaLaunchConfig_t& config, const std::function<void()>& kernel);
double exchange(double value, int gap);
}  // namespace shim

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  return shim::run(*config, [&] { kernel(arguments...); });
}

// The line tells one barrier from another.
void __syncthreads(int line = __builtin_LINE());
[[noreturn]] void __trap();

// Every lane of the warp must take part, whatever the mask.
template <class T>
T __shfl_xor_sync(unsigned, T value, int gap) {
  return static_cast<T>(shim::exchange(value, gap));
}

template <class T>
T atomicAdd(T* address, T value) {
  const T old = *address;
  *address += value;
  return old;
}

// Other threads run before it returns, so lock-free code sees them interleave.
int atomicMax(int* address, int value);
