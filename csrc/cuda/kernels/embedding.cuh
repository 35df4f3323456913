// Tangents and cotangents of a table look-up. An item is a pack of one looked-up row.
#pragma once

#include "samples.cuh"

namespace fastlin {
namespace {

template <class P>
__global__ void __launch_bounds__(kThreads)
    embedding_jvp_kernel(Array out, Array tables, Array ids, Index padding, Index length) {
  const Index first = thread_item() * P::width;
  const Index row = first / out.size[2], column = first % out.size[2];
  if (row >= out.size[1]) return;
  const Index id = within(*address<Index>(ids, row), tables.size[1]);
  map_samples<P>(
      out.size[0], length,
      [&](Index t) {
        P value = {};
        if (id != padding) value = *pack_at<P>(tables, t, id, column);
        return value;
      },
      [&](Index t, const P& value) { *pack_at<P>(out, t, row, column) = value; });
}

// P is a scalar, so that a warp's atomic additions fall on one cache line. Repeated ids are added
// in no fixed order.
template <class P>
__global__ void __launch_bounds__(kThreads)
    embedding_accumulate_kernel(Array tables, Array g, Array ids, Index padding, Index length) {
  const Index row = thread_item() / g.size[2], column = thread_item() % g.size[2];
  if (row >= g.size[1]) return;
  const Index id = within(*address<Index>(ids, row), tables.size[1]);
  if (id == padding) return;
  map_samples<P>(
      g.size[0], length, [&](Index t) { return *pack_at<P>(g, t, row, column); },
      [&](Index t, const P& value) {
        atomicAdd(address<typename P::Sum>(tables, t, id, column), value[0]);
      });
}

}  // namespace
}  // namespace fastlin
