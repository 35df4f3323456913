// A kernel that reverses 64 values twice through shared memory, with the fault that argv names.
#include <cuda_runtime.h>

#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <string>
#include <vector>

namespace {

constexpr int kCount = 64;
std::string fault;

struct alignas(16) Four {
  int values[4];
};

__global__ void reverse_twice(int* data) {
  __shared__ int cells[kCount];
  int* shared = cells;  // a pointer, so that only the guards around the array can tell
  const int i = threadIdx.x;
  shared[i] = data[i];
  if (fault != "read_too_early") __syncthreads();
  const int value = shared[kCount - 1 - i];
  if (fault != "write_too_early") __syncthreads();
  shared[i + (fault == "shared_overrun")] = value;
  if (fault != "divergent_barrier" || i < 32) __syncthreads();
  if (fault != "divergent_shuffle" || i % 2) __shfl_xor_sync(~0u, 0.0f, 1);
  data[i + (fault == "global_overrun")] = shared[kCount - 1 - i];
  if (fault == "misaligned") *reinterpret_cast<Four*>(data + 1) = {};
}

}  // namespace

int main(int, char** argv) {
  fault = argv[1];
  std::vector<int> data(kCount);
  std::iota(data.begin(), data.end(), 1);
  const std::vector<int> expected = data;
  const cudaLaunchConfig_t config = {dim3(1, fault == "grid_too_tall" ? 65536 : 1), dim3(kCount),
                                     reinterpret_cast<cudaStream_t>(1000)};
  const cudaError_t status = cudaLaunchKernelEx(&config, reverse_twice, data.data());
  std::puts(status ? cudaGetErrorString(status) : data == expected ? "correct" : "wrong values");
}
