#include "kernels/batch_norm.cuh"
#include "launchers.h"
#include "partials.h"
#include "plan.cuh"

namespace fastlin {
namespace {

// A block's set-up and final sum are paid once, so it sweeps a multiple of this many sets of cells.
constexpr int kRounds = 2;

template <class P>
Plan plan_channels(const Queue& queue, const Array& t, bool channels_last) {
  const Index channels = t.size[2] / (channels_last ? P::width : 1);
  const Index cells = t.size[1] * t.size[3] / (channels_last ? 1 : P::width);
  const int lanes = channels_last ? lanes_for(channels, kWarp)
                                  : lanes_for(ceil_div(cells, kCellsInFlight), kThreads);
  const int cell_lanes = channels_last ? kThreads / lanes : lanes;
  const Index blocks = t.size[0] * ceil_div(channels, kThreads / cell_lanes);
  const Index length = chunk_length(queue, cells, kRounds * kCellsInFlight * cell_lanes, blocks);
  return {{blocks, ceil_div(cells, length), lanes}, length};
}

// Sums x unit into `dw` and x into `db`, and returns both unrounded if `keep`.
Array channel_sums(const Queue& queue, Array dw, Array db, Array scaled, Array x, Array unit,
                   Array rstd, Array weight, bool keep, bool channels_last) {
  const int axis = channels_last ? 2 : 3;
  Array totals;
  with_packs(queue, {{scaled, axis}, {x, axis}, {unit, axis}}, [&](auto pack) {
    using P = decltype(pack);
    using S = typename P::Sum;
    const Plan plan = plan_channels<P>(queue, x, channels_last);
    const Array partials = scratch<S>(queue, x.size[0], plan.grid.y, 2, x.size[2]);
    if (keep) totals = scratch<S>(queue, x.size[0], 2, x.size[2]);
    launch(queue, "channel_sums",
           channels_last ? channel_sums_kernel<P, true> : channel_sums_kernel<P, false>, plan.grid,
           partials, scaled, x, unit, rstd, weight, plan.length);
    add_partials(queue, totals, dw, db, partials);
  });
  return totals;
}

void channel_affine(const Queue& queue, Array out, Array x, Array unit, Array totals, Array dw,
                    Array db, Array rstd, Array weight, bool channels_last) {
  if (!totals.data && !dw.data) unit = {};
  const int axis = channels_last ? 2 : 3;
  with_packs(queue, {{out, axis}, {x, axis}, {unit, axis}}, [&](auto pack) {
    using P = decltype(pack);
    const Plan plan = plan_channels<P>(queue, out, channels_last);
    launch(queue, "channel_affine",
           channels_last ? channel_affine_kernel<P, true> : channel_affine_kernel<P, false>,
           plan.grid, out, x, unit, totals, dw, db, rstd, weight, plan.length);
  });
}

}  // namespace

void batch_norm_jvp(const Queue& queue, Array out, Array dx, Array dw, Array db, Array unit,
                    Array rstd, Array weight, bool coupled, bool channels_last) {
  Array totals;
  if (dx.data && coupled) {
    totals = channel_sums(queue, {}, {}, {}, dx, unit, {}, {}, true, channels_last);
  }
  channel_affine(queue, out, dx, unit, totals, dw, db, rstd, weight, channels_last);
}

void batch_norm_vjp(const Queue& queue, Array dx, Array dw, Array db, Array g, Array unit,
                    Array rstd, Array weight, bool coupled, bool channels_last) {
  if (dx.data && coupled) {
    const Array totals = channel_sums(queue, dw, db, {}, g, unit, {}, {}, true, channels_last);
    channel_affine(queue, dx, g, unit, totals, {}, {}, rstd, weight, channels_last);
  } else if (dw.data || db.data) {
    channel_sums(queue, dw, db, dx, g, dw.data ? unit : Array{}, rstd, weight, false,
                 channels_last);
  } else if (dx.data) {
    channel_affine(queue, dx, g, {}, {}, {}, {}, rstd, weight, channels_last);
  }
}

}  // namespace fastlin
