// Work on activations that takes one pass over them.
#include "machine.h"

namespace fastlin {

void hyperbolic_tangents(Machine machine, const float* x, Index count, float* out) {
  for_each_share(machine, share_count(machine, count, count), count,
                 [&](int, Index start, Index stop) {
                   machine.variant->hyperbolic_tangents(x + start, stop - start, out + start);
                 });
}

template <class S>
void layer_norm_vjp(Machine machine, const Normalised<S>& p) {
  for_each_share(
      machine, share_count(machine, p.rows, p.copies * p.rows * p.width), p.rows,
      [&](int, Index start, Index stop) { loops_of<S>(machine).layer_norm_vjp(p, start, stop); });
}

template <class S>
void live_positions(Machine machine, Factor<S> g, Index examples, Index copies, Index positions,
                    Index width, bool* out) {
  const auto is_zero = loops_of<S>(machine).is_zero;
  const Index items = examples * positions;
  // A live position costs only its first few entries.
  const int shares = share_count(machine, items, items * kGroup);
  for_each_share(machine, shares, items, [&](int, Index start, Index stop) {
    for (Index item = start; item < stop; ++item) {
      const S* from = g.data + item / positions * g.outer + item % positions * g.position;
      Index copy = 0;
      while (copy < copies && is_zero(from + copy * g.inner, width, g.entry)) ++copy;
      out[item] = copy < copies;
    }
  });
}

template void layer_norm_vjp(Machine, const Normalised<float>&);
template void layer_norm_vjp(Machine, const Normalised<double>&);
template void live_positions(Machine, Factor<float>, Index, Index, Index, Index, bool*);
template void live_positions(Machine, Factor<double>, Index, Index, Index, Index, bool*);

}  // namespace fastlin
