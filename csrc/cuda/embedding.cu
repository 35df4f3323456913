#include "kernels/embedding.cuh"
#include "launchers.h"
#include "plan.cuh"

namespace fastlin {

void embedding_jvp(const Queue& queue, Array out, Array tables, Array ids, Index padding) {
  with_packs(queue, {{out, 2}, {tables, 2}}, [&](auto pack) {
    using P = decltype(pack);
    const Plan plan = plan_samples<P>(queue, out.size[1] * out.size[2] / P::width, out.size[0]);
    launch(queue, "embedding_jvp", embedding_jvp_kernel<P>, plan.grid, out, tables, ids, padding,
           plan.length);
  });
}

void embedding_accumulate(const Queue& queue, Array tables, Array g, Array ids, Index padding) {
  with_scalars(queue, [&](auto pack) {
    using P = decltype(pack);
    const Plan plan = plan_samples<P>(queue, g.size[1] * g.size[2], g.size[0]);
    launch(queue, "embedding_accumulate", embedding_accumulate_kernel<P>, plan.grid, tables, g, ids,
           padding, plan.length);
  });
}

}  // namespace fastlin
