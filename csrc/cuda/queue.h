// Where a call's kernels run, and what they may allocate.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "array.h"

namespace fastlin {

enum class Dtype { float32, float64, bfloat16 };

struct Queue {
  // Returns device memory that stays valid for work queued on `stream` during the call.
  using Allocate = std::function<std::uintptr_t(Index bytes)>;

  // Makes `device` current for this module's copy of the runtime.
  Queue(int device, std::uintptr_t stream, Dtype dtype, Allocate allocate);

  std::uintptr_t stream;
  Dtype dtype;
  Allocate allocate;
  int processors = 0;
};

// Why the runtime linked into this module cannot reach a device, if it cannot.
std::optional<std::string> runtime_fault();

}  // namespace fastlin
