#include "machine.h"

namespace fastlin {

// torch's own branches on every comparison, which takes most of its time.
template <class S>
void max_pool(Machine machine, const S* x, Index planes, PooledAxis down, PooledAxis across, S* out,
              Index* winners) {
  const Index positions = down.length * across.length, places = down.places * across.places;
  const Index window = down.size * across.size;
  // A tap in the padding reads the nearest entry instead, which its window has anyway.
  const auto read = [](PooledAxis axis, Index place, Index tap) {
    return std::clamp<Index>(place * axis.stride - axis.padding + tap, 0, axis.length - 1);
  };
  std::vector<Index> rows, columns;
  for (Index tap = 0; tap < down.places * down.size; ++tap) {
    rows.push_back(read(down, tap / down.size, tap % down.size) * across.length);
  }
  for (Index tap = 0; tap < across.places * across.size; ++tap) {
    columns.push_back(read(across, tap / across.size, tap % across.size));
  }
  // Vectors run across a few planes, whose windows lie alike.
  constexpr int kPlanesAtOnce = 16 / sizeof(S);
  typedef S Entries __attribute__((vector_size(16)));
  using Positions = decltype(Entries{} > Entries{});
  const Index items = (planes + kPlanesAtOnce - 1) / kPlanesAtOnce;
  const int shares = share_count(machine, items, planes * places * window);
  for_each_share(machine, shares, items, [&](int, Index start, Index stop) {
    for (Index item = start; item < stop; ++item) {
      Index own[kPlanesAtOnce];
      for (int i = 0; i < kPlanesAtOnce; ++i) {
        own[i] = std::min(item * kPlanesAtOnce + i, planes - 1);
      }
      for (Index y = 0, place = 0; y < down.places; ++y) {
        const Index* top = rows.data() + y * down.size;
        for (Index z = 0; z < across.places; ++z, ++place) {
          const Index* left = columns.data() + z * across.size;
          Entries best = Entries{} - S(__builtin_inf());
          Positions at = Positions{} + int32_t(*top + *left);
          for (const Index* row = top; row < top + down.size; ++row) {
            for (const Index* column = left; column < left + across.size; ++column) {
              Entries found;
              for (int i = 0; i < kPlanesAtOnce; ++i) {
                found[i] = x[own[i] * positions + *row + *column];
              }
              const Positions wins = (found > best) | (found != found);
              best = wins ? found : best;
              at = wins ? Positions{} + int32_t(*row + *column) : at;
            }
          }
          for (int i = 0; i < kPlanesAtOnce; ++i) {
            out[own[i] * places + place] = best[i];
            winners[own[i] * places + place] = at[i];
          }
        }
      }
    }
  });
}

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

template void max_pool(Machine, const float*, Index, PooledAxis, PooledAxis, float*, Index*);
template void max_pool(Machine, const double*, Index, PooledAxis, PooledAxis, double*, Index*);
template void max_pool_vjp(Machine, const float*, const Index*, float*, Index, Index, Index, Index);
template void max_pool_vjp(Machine, const double*, const Index*, double*, Index, Index, Index,
                           Index);

}  // namespace fastlin
