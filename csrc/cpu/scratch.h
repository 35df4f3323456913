#pragma once

#include <algorithm>
#include <functional>
#include <memory>

#include "variant.h"

namespace fastlin {

// Uninitialised memory, with a part for each share that starts on its own cache line.
template <class T>
class Scratch {
 public:
  Scratch(int shares, Index each)
      : each_((each + kLine - 1) / kLine * kLine), memory_(new T[shares * each_ + kLine]) {}

  T* of(int share) const {
    const Index past = reinterpret_cast<uintptr_t>(memory_.get()) % kLineBytes / sizeof(T);
    return memory_.get() + (kLine - past) + share * each_;
  }

 private:
  static constexpr Index kLine = kLineBytes / sizeof(T);
  Index each_;
  std::unique_ptr<T[]> memory_;
};

// Writes to `out` the sum, in order, of every share's `size` entries. The first share's are spoilt.
template <class S>
void add_shares(const Scratch<double>& sums, int shares, Index size, S* out) {
  double* total = sums.of(0);
  for (int share = 1; share < shares; ++share) {
    std::transform(total, total + size, sums.of(share), total, std::plus<>());
  }
  std::copy_n(total, size, out);
}

}  // namespace fastlin
