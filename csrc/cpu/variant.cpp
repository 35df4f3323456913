#include "kernels.h"

namespace fastlin {

std::vector<const Variant*> supported_variants() {
  std::vector<const Variant*> found;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
      found.push_back(&variants::avx512);
    }
    found.push_back(&variants::avx2);
  }
#endif
  found.push_back(&variants::baseline);
  return found;
}

bool threaded() {
#ifdef _OPENMP
  return true;
#else
  return false;
#endif
}

}  // namespace fastlin
