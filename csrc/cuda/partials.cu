#include "partials.h"

#include "kernels/partials.cuh"
#include "launch.cuh"

namespace fastlin {

void add_partials(const Queue& queue, Array totals, Array dw, Array db, Array partials) {
  const int lanes = kThreads / lanes_for(ceil_div(partials.size[1], 4), 32);
  const Grid grid = {ceil_div(partials.size[0] * partials.size[3], lanes), 1, lanes};
  with_scalars(queue, [&](auto pack) {
    launch(queue, "add_partials", add_partials_kernel<decltype(pack)>, grid, totals, dw, db,
           partials);
  });
}

}  // namespace fastlin
