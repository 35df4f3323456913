#include "kernels/avg_pool.cuh"
#include "kernels/max_pool.cuh"
#include "launchers.h"
#include "plan.cuh"

namespace fastlin {
namespace {

Index sample_size(const Array& t) { return t.size[1] * t.size[2] * t.size[3]; }

// An int array (N, K, positions) of -1, laid out as the tangents are.
Array empty_lists(const Queue& queue, const Array& t, bool channels_last) {
  Array lists = scratch<int>(queue, t.size[1], t.size[2], t.size[3]);
  if (channels_last) lists.stride[1] = 1, lists.stride[2] = t.size[2];
  check(cudaMemsetAsync(lists.data, 0xff, sample_size(t) * sizeof(int),
                        reinterpret_cast<cudaStream_t>(queue.stream)),
        "cudaMemsetAsync");
  return lists;
}

template <class Run>
void with_channel_packs(const Queue& queue, const Array& a, const Array& b, bool channels_last,
                        Run run) {
  if (!channels_last) return with_scalars(queue, run);
  with_packs(queue, {{a, 1}, {b, 1}}, run);
}

}  // namespace

void max_pool_jvp(const Queue& queue, Array out, Array t, Array winners, bool channels_last) {
  with_scalars(queue, [&](auto pack) {
    using P = decltype(pack);
    const Plan plan = plan_samples<P>(queue, sample_size(out), out.size[0]);
    launch(queue, "max_pool_jvp", max_pool_jvp_kernel<P>, plan.grid, out, t, winners, channels_last,
           plan.length);
  });
}

void max_pool_vjp(const Queue& queue, Array out, Array g, Array winners, bool channels_last) {
  const Array heads = empty_lists(queue, out, channels_last);
  const Array links = empty_lists(queue, g, channels_last);
  launch(queue, "link_winners", link_winners_kernel,
         {ceil_div(sample_size(g), kThreads), 1, kThreads}, heads, links, winners, channels_last);
  with_scalars(queue, [&](auto pack) {
    using P = decltype(pack);
    const Plan plan = plan_samples<P>(queue, sample_size(out), out.size[0]);
    launch(queue, "max_pool_vjp", max_pool_vjp_kernel<P>, plan.grid, out, g, heads, links,
           channels_last, plan.length);
  });
}

void avg_pool_jvp(const Queue& queue, Array out, Array t, Window window, bool channels_last) {
  // Where width is the fast axis, only threads that share a large window read side by side.
  const int lanes = channels_last ? 1 : lanes_for(window.size[0] * window.size[1] / 8, kWarp);
  with_channel_packs(queue, out, t, channels_last, [&](auto pack) {
    using P = decltype(pack);
    const Index threads = sample_size(out) / P::width * lanes;
    const Plan plan = plan_samples<P>(queue, threads, out.size[0], lanes);
    launch(queue, "avg_pool_jvp", avg_pool_jvp_kernel<P>, plan.grid, out, t, window, channels_last,
           plan.length);
  });
}

void avg_pool_vjp(const Queue& queue, Array out, Array g, Window window, bool channels_last) {
  with_channel_packs(queue, out, g, channels_last, [&](auto pack) {
    using P = decltype(pack);
    const Plan plan = plan_samples<P>(queue, sample_size(out) / P::width, out.size[0]);
    launch(queue, "avg_pool_vjp", avg_pool_vjp_kernel<P>, plan.grid, out, g, window, channels_last,
           plan.length);
  });
}

}  // namespace fastlin
