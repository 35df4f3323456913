#include "kernels/activation.cuh"
#include "kernels/softmax.cuh"
#include "launchers.h"
#include "plan.cuh"

namespace fastlin {

void activation_product(const Queue& queue, Array out, Array t, Array slope) {
  with_packs(queue, {{out, 2}, {t, 2}, {slope, 2}}, [&](auto pack) {
    using P = decltype(pack);
    const Plan plan = plan_samples<P>(queue, t.size[0] * t.size[2] / P::width, t.size[1]);
    launch(queue, "activation_product", activation_kernel<P>, plan.grid, out, t, slope,
           plan.length);
  });
}

void softmax_product(const Queue& queue, Array out, Array t, Array probs, bool log,
                     bool transposed) {
  with_packs(queue, {{out, 2}, {t, 2}, {probs, 1}}, [&](auto pack) {
    using P = decltype(pack);
    const Plan plan = plan_rows<P>(queue, t);
    launch(queue, "softmax_product", softmax_kernel<P>, plan.grid, out, t, probs, log, transposed,
           plan.length);
  });
}

}  // namespace fastlin
