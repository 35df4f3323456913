// Neighbouring values that a thread moves in one instruction. Kernels are templates over a pack.
#pragma once

#include <cuda_bf16.h>
#include <cuda_runtime.h>

#include <cstring>
#include <type_traits>

#include "../array.h"

namespace fastlin {

constexpr int kThreads = 256;  // in every block
constexpr int kWarp = 32;
constexpr int kPackBytes = 16;

template <class T, int Width>
struct alignas(sizeof(T) * Width) Pack {
  using Value = T;
  using Sum = std::conditional_t<std::is_same_v<T, double>, double, float>;
  static constexpr int width = Width;

  T values[Width];

  __device__ Sum operator[](int j) const { return static_cast<Sum>(values[j]); }
  __device__ void set(int j, Sum value) { values[j] = static_cast<T>(value); }
};

template <class T>
using FullPack = Pack<T, kPackBytes / sizeof(T)>;

template <class T>
__device__ __forceinline__ T* address(const Array& a, Index i, Index j = 0, Index k = 0,
                                      Index l = 0) {
  return static_cast<T*>(a.data) +
         (i * a.stride[0] + j * a.stride[1] + k * a.stride[2] + l * a.stride[3]);
}

// The pack that starts at an element.
template <class P>
__device__ __forceinline__ P* pack_at(const Array& a, Index i, Index j = 0, Index k = 0,
                                      Index l = 0) {
  return reinterpret_cast<P*>(address<typename P::Value>(a, i, j, k, l));
}

// A store in one instruction. nvcc splits a plain assignment of a pack that a loop has summed.
template <class P>
__device__ __forceinline__ void store_whole(P* target, const P& pack) {
  if constexpr (P::width == 1) {
    *target = pack;
  } else {
    uint4 words;
    memcpy(&words, &pack, sizeof words);
    __stwb(reinterpret_cast<uint4*>(target), words);
  }
}

// One element of a vector or matrix, or `absent` if there is no such array.
template <class P>
__device__ __forceinline__ typename P::Sum value_or(typename P::Sum absent, const Array& a, Index i,
                                                    Index j = 0) {
  return a.data ? static_cast<typename P::Sum>(*address<typename P::Value>(a, i, j)) : absent;
}

// An index that came from a tensor. One out of range stops the kernel, as it does in torch.
__device__ __forceinline__ Index within(Index index, Index size) {
  if (index < 0 || index >= size) __trap();
  return index;
}

}  // namespace fastlin
