// The end of a sum over rows or pixels that was begun in chunks.
#pragma once

#include "queue.h"

namespace fastlin {

// Sums `partials` (T, chunks, 2, K) into any of `totals` (T, 2, K), and `dw` and `db` (T, K).
void add_partials(const Queue& queue, Array totals, Array dw, Array db, Array partials);

}  // namespace fastlin
