#include "machine.h"
#include "scratch.h"

namespace fastlin {

void convolve_3x3(Machine machine, Convolution c, Index images) {
  // Many filters are taken in slices, whose planes stay in the last-level cache.
  constexpr Index kFiltersAtOnce = 1 << 16;
  const Index slice = whole_groups(std::clamp<Index>(kFiltersAtOnce / c.inputs, 1, c.outputs));
  const Index patches = images * ((c.height + 3) / 4) * ((c.width + 3) / 4);
  const int shares = share_count(machine, patches, patches * c.inputs * c.outputs);
  const Index filters = kPlanes * (c.inputs + 2) * slice;
  const Index each = kPlanes * (plane_size(kPatches, c.inputs + 16) + plane_size(kPatches, kGroup));

  const Scratch<float> memory(1, filters + shares * each);
  c.planes = memory.of(0);

  for (c.first = 0; c.first < c.outputs; c.first += slice) {
    c.count = std::min(slice, c.outputs - c.first);
    for_each_share(machine, shares, c.inputs, [&](int, Index start, Index stop) {
      machine.variant->filter_planes(c, start, stop);
    });
    for_each_share(machine, shares, patches, [&](int share, Index start, Index stop) {
      machine.variant->convolve_patches(c, start, stop, c.planes + filters + share * each);
    });
  }
}

template <class S>
void apply_taps(Machine machine, const Tapped<S>& c) {
  const Index read = c.images * c.places * c.window * c.inputs;
  if (!c.filters) {
    for_each_share(
        machine, share_count(machine, c.images, read), c.images,
        [&](int, Index start, Index stop) { loops_of<S>(machine).gather_taps(c, start, stop); });
    return;
  }
  constexpr Index kImages = kImageBytes / sizeof(S);
  const Index items = (c.images + kImages - 1) / kImages;
  const int shares = share_count(machine, items, read);
  const Scratch<S> scratch(shares, (c.positions * c.inputs + c.places * c.outputs) * kImages);
  for_each_share(machine, shares, items, [&](int share, Index start, Index stop) {
    loops_of<S>(machine).convolve_taps(c, start, stop, scratch.of(share));
  });
}

template <class S>
void channels_last(Machine machine, const S* x, Index images, Index channels, Index positions,
                   S* out) {
  const Index items = images * ((positions + kTransposed - 1) / kTransposed);
  const int shares = share_count(machine, items, images * channels * positions);
  for_each_share(machine, shares, items, [&](int, Index start, Index stop) {
    loops_of<S>(machine).channels_last(x, channels, positions, start, stop, out);
  });
}

template void channels_last(Machine, const float*, Index, Index, Index, float*);
template void channels_last(Machine, const double*, Index, Index, Index, double*);
template void apply_taps(Machine, const Tapped<float>&);
template void apply_taps(Machine, const Tapped<double>&);

}  // namespace fastlin
