#include "kernels/layer_norm.cuh"
#include "launchers.h"
#include "partials.h"
#include "plan.cuh"

namespace fastlin {
namespace {

// A block that sums parameter gradients writes as much as two rows, so it should read many more.
constexpr int kRoundsPerPartial = 4;

// (T, R, D) as the channels-last (T, 1, D, R), whose parameters act as batch norm's do.
Array as_channels(const Array& t) {
  return {t.data, {t.size[0], 1, t.size[2], t.size[1]}, {t.stride[0], 0, t.stride[2], t.stride[1]}};
}

Array as_one_sample(const Array& a) {
  return {a.data, {1, a.size[0], a.size[1], 1}, {0, a.stride[0], a.stride[1], 0}};
}

}  // namespace

void layer_norm_jvp(const Queue& queue, Array out, Array dx, Array dw, Array db, Array unit,
                    Array rstd, Array weight, bool centred) {
  if (!dx.data) {
    return batch_norm_jvp(queue, as_channels(out), {}, dw, db, as_channels(as_one_sample(unit)), {},
                          {}, false, true);
  }
  with_packs(queue, {{out, 2}, {dx, 2}, {dw, 1}, {db, 1}, {unit, 1}, {weight, 0}}, [&](auto pack) {
    using P = decltype(pack);
    const Plan plan = plan_rows<P>(queue, dx);
    launch(queue, "layer_norm_jvp", layer_norm_jvp_kernel<P>, plan.grid, out, dx, dw, db, unit,
           rstd, weight, centred, plan.length);
  });
}

void layer_norm_vjp(const Queue& queue, Array dx, Array dw, Array db, Array g, Array unit,
                    Array rstd, Array weight, bool centred) {
  bool fused = false;
  if (dx.data) {
    with_packs(queue, {{dx, 2}, {g, 2}, {unit, 1}, {weight, 0}}, [&](auto pack) {
      using P = decltype(pack);
      fused = (dw.data || db.data) && g.size[2] <= kThreads * kHeld<P> * P::width;
      const Plan plan = plan_rows<P>(queue, g, fused ? kRoundsPerPartial : 1);
      Array partials;
      if (fused) partials = scratch<typename P::Sum>(queue, g.size[0], plan.grid.y, 2, g.size[2]);
      launch(queue, "layer_norm_vjp",
             fused ? layer_norm_vjp_kernel<P, true> : layer_norm_vjp_kernel<P, false>, plan.grid,
             dx, partials, g, unit, rstd, weight, centred, plan.length);
      if (fused) add_partials(queue, {}, dw, db, partials);
    });
  }
  if (!fused) {
    batch_norm_vjp(queue, {}, dw, db, as_channels(g), as_channels(as_one_sample(unit)), {}, {},
                   false, true);
  }
}

}  // namespace fastlin
