// The rows of a weight that acts entry by entry, such as a norm's: sums over the positions.
#pragma once

#include "panels.h"

namespace fastlin {
namespace {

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
      for (Index j = 0; j < p.columns; j += kLanes<S>) {
        const Index count = p.columns - j;
        const auto read = [&](const S* from) {
          return count >= kLanes<S> ? load(from + j) : load_first(from + j, count);
        };
        Vector<S> sum = {};
        for (Index k = first; k < last; ++k) {
          const Vector<S> term = read(left + k * p.left.position);
          sum += right ? term * read(right + k * p.right.position) : term;
        }
        if (p.add || first > 0) sum += read(out);
        count >= kLanes<S> ? store(out + j, sum) : store_first(out + j, sum, count);
      }
    }
  }
}

}  // namespace
}  // namespace fastlin
