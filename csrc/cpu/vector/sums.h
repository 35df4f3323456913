// The rows of a weight that acts entry by entry, such as a norm's: sums over the positions.
#pragma once

#include "panels.h"

namespace fastlin {
namespace {

// Sums the positions [first, last) of so many vectors of entries.
template <int Wide, class S, class Read, class Write>
__attribute__((always_inline)) inline void sum_entries(const S* left, const S* right,
                                                       const OuterSums<S>& p, Index first,
                                                       Index last, S* out, bool add, Read read,
                                                       Write write) {
  Vector<S> sums[Wide] = {};
  for (Index k = first; k < last; ++k) {
    FASTLIN_UNROLL for (int j = 0; j < Wide; ++j) {
      const Vector<S> term = read(left + k * p.left.position + j * kLanes<S>);
      sums[j] += right ? term * read(right + k * p.right.position + j * kLanes<S>) : term;
    }
  }
  FASTLIN_UNROLL for (int j = 0; j < Wide; ++j) {
    S* to = out + j * kLanes<S>;
    write(to, add ? sums[j] + read(to) : sums[j]);
  }
}

// An item is (outer, inner). Both factors have unit stride along their entries, of which there are
// `columns`. A null `right` stands for ones.
template <class S>
void entry_sums(const OuterSums<S>& p, Index start, Index stop) {
  constexpr Index kAtOnce = 32;  // positions, which stay in cache while their entries are summed
  for (Index item = start; item < stop; ++item) {
    const Index outer = item / p.inner, inner = item % p.inner;
    const S* left = p.left.data + outer * p.left.outer + inner * p.left.inner;
    const S* right = p.right.data ? p.right.data + outer * p.right.outer : nullptr;
    S* out = p.out + outer * p.out_outer + inner * p.out_inner;
    for (Index first = 0; first < p.depth; first += kAtOnce) {
      const Index last = smaller(first + kAtOnce, p.depth);
      const bool add = p.add || first > 0;
      // Several vectors at a time take whole cache lines, and do not wait for each other.
      in_blocks<4>(0, p.columns / kLanes<S>, [&](Index vector, auto wide) {
        const Index j = vector * kLanes<S>;
        sum_entries<decltype(wide)::value>(left + j, right ? right + j : nullptr, p, first, last,
                                           out + j, add, load<S>, store<S>);
      });
      if (const Index count = p.columns % kLanes<S>, j = p.columns - count; count) {
        sum_entries<1>(
            left + j, right ? right + j : nullptr, p, first, last, out + j, add,
            [&](const S* from) { return load_first(from, count); },
            [&](S* to, Vector<S> v) { store_first(to, v, count); });
      }
    }
  }
}

}  // namespace
}  // namespace fastlin
