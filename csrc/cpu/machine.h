// Running on a Machine: its loops for a type, and its threads.
#pragma once

#include <algorithm>
#include <type_traits>

#include "kernels.h"

namespace fastlin {

template <class S>
const Loops<S>& loops_of(Machine machine) {
  if constexpr (std::is_same_v<S, float>) {
    return machine.variant->f32;
  } else {
    return machine.variant->f64;
  }
}

// About as many multiply-adds take as long as touching one number in a sweep.
constexpr Index kWorkPerElement = 16;

// Into how many shares to split `items` that touch `elements` numbers in all. Waking the threads
// costs some microseconds, so small jobs get one.
inline int share_count(Machine machine, Index items, Index elements) {
  constexpr Index kElementsPerShare = 1 << 15;
  const Index most = std::min({Index(machine.threads), items, elements / kElementsPerShare});
  return int(std::max<Index>(most, 1));
}

// Calls body(share, start, stop) for each share of [0, items). The split does not depend on how
// many threads OpenMP grants, and `body` must not throw.
template <class Body>
void for_each_share([[maybe_unused]] Machine machine, int shares, Index items, Body body) {
  if (shares == 1) return body(0, 0, items);
  // A team smaller than torch's would make libgomp end the spare threads and start them again.
#ifdef _OPENMP
#pragma omp parallel for schedule(static, 1) num_threads(machine.threads)
#endif
  for (int share = 0; share < shares; ++share) {
    body(share, items * share / shares, items * (share + 1) / shares);
  }
}

}  // namespace fastlin
