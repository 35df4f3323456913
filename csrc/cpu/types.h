// Plain data shared by every object, whatever vector code it is compiled for. No functions belong
// here: see vector/simd.h.
#pragma once

#include <stdint.h>

namespace fastlin {

using Index = int64_t;

// The upper half of a float.
enum class BFloat16 : uint16_t {};

// Unit stride along columns, and `stride` elements between rows.
template <class T>
struct Matrix {
  T* data;
  Index stride;
};

// What, beside its index, determines one entry of noise.
struct NoiseKey {
  uint64_t seed;
  uint32_t sample;
  uint32_t stream;
};

}  // namespace fastlin
