#include "machine.h"

namespace fastlin {

// Each plane is cleared just before it is added to, so it goes to memory once.
template <class S>
void max_pool_vjp(Machine machine, const S* g, const Index* winners, S* out, Index copies,
                  Index planes, Index places, Index positions) {
  const Index items = copies * planes;
  const int shares = share_count(machine, items, items * positions);
  for_each_share(machine, shares, items, [&](int, Index start, Index stop) {
    for (Index item = start; item < stop; ++item) {
      const S* from = g + item * places;
      const Index* at = winners + item % planes * places;
      S* to = out + item * positions;
      std::fill_n(to, positions, S(0));
      for (Index place = 0; place < places; ++place) to[at[place]] += from[place];
    }
  });
}

template void max_pool_vjp(Machine, const float*, const Index*, float*, Index, Index, Index, Index);
template void max_pool_vjp(Machine, const double*, const Index*, double*, Index, Index, Index,
                           Index);

}  // namespace fastlin
