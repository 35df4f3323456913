// The two sweeps over the state: products with the rows, and updates by them.
#include "tiling.h"

namespace fastlin {

template <class S, class R>
void sweep_products(Machine machine, const Operands<S, R>& operands, S* out) {
  const Index T = operands.samples, M = operands.row_count;
  const bool block = operands.velocity.data != nullptr;
  const Index size = (block ? 2 * T + M : T) * M;
  const auto products = loops_of<S>(machine).products;
  const Tiling<S, R> tiling(machine, operands);

  // A sum stays in S for one tile only, so its error does not grow with the number of columns.
  const Scratch<double> sums(tiling.shares(), size);
  for (int share = 0; share < tiling.shares(); ++share) std::fill_n(sums.of(share), size, 0.0);
  tiling.for_each(false, [&](int share, const Tile<S>& tile) { products(tile, sums.of(share)); });

  add_shares(sums, tiling.shares(), size, out);
  if (!block) return;
  S* gram = out + 2 * T * M;
  for (Index i = 0; i < M; ++i) {
    for (Index j = 0; j < i; ++j) gram[j * M + i] = gram[i * M + j];
  }
}

template <class S, class R>
void sweep_update(Machine machine, const Operands<S, R>& operands, UpdateKind kind,
                  const Update<S>& update) {
  const Loops<S>& loops = loops_of<S>(machine);
  const auto loop = kind == UpdateKind::kAccumulate    ? loops.accumulate
                    : kind == UpdateKind::kStep        ? loops.step
                    : kind == UpdateKind::kBlockUpdate ? loops.block_update
                                                       : loops.advance;
  Tiling<S, R>(machine, operands).for_each(true, [&](int, const Tile<S>& tile) {
    loop(tile, update);
  });
}

#define FASTLIN_SWEEPS(S, R)                                        \
  template void sweep_products(Machine, const Operands<S, R>&, S*); \
  template void sweep_update(Machine, const Operands<S, R>&, UpdateKind, const Update<S>&);

FASTLIN_SWEEPS(float, float)
FASTLIN_SWEEPS(float, BFloat16)
FASTLIN_SWEEPS(double, double)

}  // namespace fastlin
