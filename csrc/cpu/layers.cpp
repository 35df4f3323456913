// Products with a layer's inputs and cotangents: writing its rows, or standing in for them.
#include <cmath>

#include "machine.h"
#include "scratch.h"

namespace fastlin {
namespace {

Index blocks(Index items, Index most) { return (items + most - 1) / most; }

// A chunk of rows fits the second-level cache, and a block of columns the third.
template <class S>
Blocking blocking(const OuterSums<S>& p, int shares) {
  constexpr Index kTallest = 192, kShortest = 24, kWidest = 3072, kDeepest = 1536 / sizeof(S);
  const Index matrices = p.outer * p.inner;
  // Each share packs its own rows and columns, so its part of the result should be near square.
  const Index side = Index(std::sqrt(double(matrices * p.rows * p.columns) / shares));
  const Index across = blocks(p.columns, std::clamp(2 * side, 4 * kGroup, kWidest));
  const Index columns = whole_groups(blocks(p.columns, across));
  const Index others = matrices * blocks(p.columns, columns);
  Index chunks = blocks(p.rows, kTallest);
  while (chunks * others % shares && chunks * others < 32 * shares &&
         p.rows >= kShortest * (chunks + 1)) {
    ++chunks;
  }
  return {chunks, columns, blocks(p.depth, blocks(p.depth, kDeepest))};
}

}  // namespace

template <class S>
void outer_sums(Machine machine, const OuterSums<S>& p) {
  const Index matrices = p.outer * p.inner;
  const Index elements = matrices * p.rows * p.columns * (1 + p.depth / kWorkPerElement);
  const Blocking by = blocking(p, share_count(machine, elements, elements));
  const Index items = matrices * blocks(p.columns, by.columns) * by.chunks;
  const int shares = share_count(machine, items, elements);
  const Index tallest = blocks(blocks(p.rows, kPanelRows), by.chunks) * kPanelRows;
  const Scratch<S> scratch(
      shares, by.columns * by.depth + odd_lines<S>(tallest) * odd_lines<S>(by.depth + kGroup));
  for_each_share(machine, shares, items, [&](int share, Index start, Index stop) {
    loops_of<S>(machine).outer_sums(p, by, start, stop, scratch.of(share));
  });
}

template <class S>
void entry_sums(Machine machine, const OuterSums<S>& p) {
  const Index items = p.outer * p.inner;
  for_each_share(
      machine, share_count(machine, items, items * p.depth * p.columns), items,
      [&](int, Index start, Index stop) { loops_of<S>(machine).entry_sums(p, start, stop); });
}

template <class S>
void factored_products(Machine machine, const Factored<S>& p, S* out) {
  const Index positions = p.examples * p.positions, size = p.samples * p.examples * p.outputs;
  const Index items = blocks(positions, kPositions) * p.height;
  const int shares = share_count(
      machine, items, p.samples * p.height * p.width * (1 + positions / kWorkPerElement));
  const Scratch<S> scratch(shares, (kPanelColumns + (8 + p.samples) * p.outputs) * kPositions);
  const Scratch<double> sums(shares, size);
  for_each_share(machine, shares, items, [&](int share, Index start, Index stop) {
    std::fill_n(sums.of(share), size, 0.0);
    loops_of<S>(machine).factored_products(p, start, stop, scratch.of(share), sums.of(share));
  });
  add_shares(sums, shares, size, out);
}

template <class S>
void factored_cross(Machine machine, const Cross<S>& p) {
  Index width = 0;
  for (Index at = 0; at < p.count; ++at) width += p.pairs[at].width;
  const Index items = blocks(p.columns, kGroup) * p.rows;
  const int shares =
      share_count(machine, items, p.rows * (p.columns + width * (1 + p.columns / kWorkPerElement)));
  const Scratch<S> scratch(shares, width * kGroup);
  for_each_share(machine, shares, items, [&](int share, Index start, Index stop) {
    loops_of<S>(machine).factored_cross(p, start, stop, scratch.of(share));
  });
}

template void factored_cross(Machine, const Cross<float>&);
template void factored_cross(Machine, const Cross<double>&);
template void outer_sums(Machine, const OuterSums<float>&);
template void outer_sums(Machine, const OuterSums<double>&);
template void entry_sums(Machine, const OuterSums<float>&);
template void entry_sums(Machine, const OuterSums<double>&);
template void factored_products(Machine, const Factored<float>&, float*);
template void factored_products(Machine, const Factored<double>&, double*);

}  // namespace fastlin
