// A strided tensor, as the launchers and the kernels see it.
#pragma once

#include <cstdint>

namespace fastlin {

using Index = std::int64_t;

// Strides count elements, and are zero along axes of length one. Null data is an absent tensor.
struct Array {
  void* data = nullptr;
  Index size[4] = {1, 1, 1, 1};
  Index stride[4] = {0, 0, 0, 0};
};

// An average-pooling window along height and width. A divisor of zero means the cells covered.
struct Window {
  Index size[2];
  Index stride[2];
  Index padding[2];
  bool count_padding;
  Index divisor;
};

}  // namespace fastlin
