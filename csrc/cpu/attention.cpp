#include "machine.h"
#include "scratch.h"

namespace fastlin {

template <class S>
void attention_jvp(Machine machine, const Attention<S>& p) {
  constexpr Index kPackedBytes = 1 << 20;
  const Index items = p.examples * p.heads, keys = whole_groups(p.keys);
  const Index each = keys * (whole_groups(p.width) + whole_groups(p.value_width));
  const Index together = std::clamp<Index>(kPackedBytes / sizeof(S) / each, 1, p.copies);
  const Index size = (1 + together) * each + 2 * kGroup * (keys + kLineBytes / sizeof(S));
  const int shares = share_count(machine, items, items * p.copies * p.queries * p.keys);
  const Scratch<S> scratch(shares, size);
  for_each_share(machine, shares, items, [&](int share, Index start, Index stop) {
    loops_of<S>(machine).attention_jvp(p, together, start, stop, scratch.of(share));
  });
}

template <class S>
void attention_vjp(Machine machine, const Attention<S>& p) {
  const Index items = p.examples * p.heads, keys = whole_groups(p.keys);
  const Index size = (2 * keys + kGroup) * whole_groups(p.width) +
                     (keys + kGroup) * whole_groups(p.value_width) +
                     2 * kGroup * (keys + kLineBytes / sizeof(S));
  const int shares = share_count(machine, items, items * p.copies * p.queries * p.keys);
  const Scratch<S> scratch(shares, size);
  for_each_share(machine, shares, items, [&](int share, Index start, Index stop) {
    std::fill_n(scratch.of(share), size, S(0));  // lanes past a row's end are read, and dropped
    loops_of<S>(machine).attention_vjp(p, start, stop, scratch.of(share));
  });
}

template void attention_jvp(Machine, const Attention<float>&);
template void attention_jvp(Machine, const Attention<double>&);
template void attention_vjp(Machine, const Attention<float>&);
template void attention_vjp(Machine, const Attention<double>&);

}  // namespace fastlin
