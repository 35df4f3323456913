// Grids for the sweeps of kernels/row.cuh and kernels/samples.cuh.
#pragma once

#include "kernels/row.cuh"
#include "kernels/samples.cuh"
#include "launch.cuh"

namespace fastlin {
namespace {

// A grid, and the length of the chunks along its y axis.
struct Plan {
  Grid grid;
  Index length;
};

// For `t` (T, R, D). A block sweeps a multiple of `rounds` sets of rows.
template <class P>
Plan plan_rows(const Queue& queue, const Array& t, int rounds = 1) {
  const Index packs = t.size[2] / P::width;
  const int cache_line = lanes_for(packs, P::width == 1 ? kWarp : 128 / kPackBytes);
  const int lanes = std::max(cache_line, lanes_for(ceil_div(packs, kHeld<P>), kThreads));
  const Index length = chunk_length(queue, t.size[1], rounds * (kThreads / lanes), t.size[0]);
  return {{t.size[0], ceil_div(t.size[1], length), lanes}, length};
}

// The samples stay in one chunk, and the primal is read once, unless the items are too few.
template <class P>
Plan plan_samples(const Queue& queue, Index threads, Index samples, int lanes = kThreads) {
  const Index blocks = ceil_div(threads, kThreads);
  const Index length = chunk_length(queue, samples, kSamplesInFlight<P>, blocks);
  return {{blocks, ceil_div(samples, length), lanes}, length};
}

}  // namespace
}  // namespace fastlin
