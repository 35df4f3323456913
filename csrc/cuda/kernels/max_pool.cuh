// Tangents and cotangents of max pooling. P is a scalar, since each channel has its own winner.
//
// The cotangent gathers instead of scattering. The winners are first turned, once for all samples,
// into a list for each position of the windows it won. Each result is then summed in the summing
// type, in a fixed order, and written once.
#pragma once

#include "samples.cuh"

namespace fastlin {
namespace {

// This thread's entry of an array (N, channels, positions), taken in the order of memory.
struct PoolItem {
  Index n, k, position;

  __device__ PoolItem(Index channels, Index positions, bool channels_last) {
    const Index fast = channels_last ? channels : positions;
    const Index slow = channels_last ? positions : channels;
    const Index line = thread_item() / fast, along = thread_item() % fast;
    n = line / slow;
    k = channels_last ? along : line % slow;
    position = channels_last ? line % slow : along;
  }
};

template <class P>
__global__ void __launch_bounds__(kThreads)
    max_pool_jvp_kernel(Array out, Array t, Array winners, bool channels_last, Index length) {
  const PoolItem item(out.size[2], out.size[3], channels_last);
  if (item.n >= out.size[1]) return;
  const Index winner = within(*address<Index>(winners, item.n, item.k, item.position), t.size[3]);
  map_samples<P>(
      out.size[0], length,
      [&](Index sample) { return *pack_at<P>(t, sample, item.n, item.k, winner); },
      [&](Index sample, const P& value) {
        *pack_at<P>(out, sample, item.n, item.k, item.position) = value;
      });
}

// `heads` (N, K, S) gets the last window that each position won, and `links` (N, K, O) the one
// before each window. Both start at -1. A slot keeps the greater of two windows and passes the
// lesser on to the greater's link, so the lists end up sorted however the threads interleave.
__global__ void __launch_bounds__(kThreads)
    link_winners_kernel(Array heads, Array links, Array winners, bool channels_last) {
  const PoolItem item(winners.size[1], winners.size[2], channels_last);
  if (item.n >= winners.size[0]) return;
  const Index winner = *address<Index>(winners, item.n, item.k, item.position);
  int* slot = address<int>(heads, item.n, item.k, within(winner, heads.size[2]));
  int window = static_cast<int>(item.position);
  for (int held; (held = atomicMax(slot, window)) >= 0;) {
    slot = address<int>(links, item.n, item.k, held > window ? held : window);
    if (held < window) window = held;
  }
}

template <class P>
__global__ void __launch_bounds__(kThreads)
    max_pool_vjp_kernel(Array out, Array g, Array heads, Array links, bool channels_last,
                        Index length) {
  using T = typename P::Value;
  const PoolItem item(out.size[2], out.size[3], channels_last);
  if (item.n >= out.size[1]) return;
  const int head = *address<int>(heads, item.n, item.k, item.position);
  const Chunk samples(out.size[0], length);
  for (Index t = samples.begin; t < samples.end; t += kSamplesInFlight<P>) {
    SampleSums<P> total(samples.end - t);
    for (int window = head; window >= 0; window = *address<int>(links, item.n, item.k, window)) {
      total.add(address<T>(g, t, item.n, item.k, window), g.stride[0], 1);
    }
    total.store(address<T>(out, t, item.n, item.k, item.position), out.stride[0]);
  }
}

}  // namespace
}  // namespace fastlin
