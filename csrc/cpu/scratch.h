#pragma once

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

}  // namespace fastlin
