#include "queue.h"

#include <utility>

#include "check.h"

namespace fastlin {

Queue::Queue(int device, std::uintptr_t stream, Dtype dtype, Allocate allocate)
    : stream(stream), dtype(dtype), allocate(std::move(allocate)) {
  check(cudaSetDevice(device), "cudaSetDevice");
  check(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device),
        "cudaDeviceGetAttribute");
}

std::optional<std::string> runtime_fault() {
  int devices = 0;
  const cudaError_t status = cudaGetDeviceCount(&devices);
  if (status == cudaSuccess) return std::nullopt;
  return "the extension's CUDA " + std::to_string(CUDART_VERSION / 1000) +
         " runtime cannot start: " + cudaGetErrorString(status);
}

}  // namespace fastlin
