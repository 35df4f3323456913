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

namespace {

// Gathers taps from images whose planes are dense. Along a window's row they read neighbours, so
// one copy of kRun entries serves several, and the next copy overwrites what it wrote beyond them.
template <class S>
void gather_runs(Machine machine, int shares, const Tapped<S>& c) {
  constexpr Index kRun = 8;
  struct Run {
    Index position, tap;
  };
  std::vector<Run> runs;
  std::vector<size_t> firsts = {0};
  for (const Index* taps = c.taps; taps < c.taps + c.places * c.window; taps += c.window) {
    for (Index w = 0; w < c.window; ++w) {
      const bool follows = w > 0 && w - runs.back().tap < kRun &&
                           (taps[w - 1] < 0 ? taps[w] < 0 : taps[w] == taps[w - 1] + 1);
      if (!follows) runs.push_back({taps[w] < 0 ? c.positions : taps[w], w});
    }
    firsts.push_back(runs.size());
  }
  // Each plane is copied with zeros after it, and the last patches of a share go through `spare`.
  const Index plane = c.positions + kRun, patch = c.inputs * c.window;
  const Scratch<S> scratch(shares, c.inputs * plane + patch + kRun);
  for_each_share(machine, shares, c.images, [&](int share, Index start, Index stop) {
    S *planes = scratch.of(share), *spare = planes + c.inputs * plane;
    S *out = c.out + start * c.places * patch, *const end = c.out + stop * c.places * patch;
    std::fill(planes, spare, S(0));
    const Index inputs = c.inputs, window = c.window;
    for (Index image = start; image < stop; ++image) {
      for (Index channel = 0; channel < inputs; ++channel) {
        std::copy_n(c.x + image * c.image_stride + channel * c.channel_stride, c.positions,
                    planes + channel * plane);
      }
      for (Index place = 0; place < c.places; ++place, out += patch) {
        const Run *first = runs.data() + firsts[place], *last = runs.data() + firsts[place + 1];
        S* const to = end - out < patch + kRun ? spare : out;
        for (Index channel = 0; channel < inputs; ++channel) {
          for (const Run* run = first; run < last; ++run) {
            __builtin_memcpy(to + channel * window + run->tap,
                             planes + channel * plane + run->position, kRun * sizeof(S));
          }
        }
        if (to == spare) std::copy_n(spare, patch, out);
      }
    }
  });
}

}  // namespace

template <class S>
void apply_taps(Machine machine, const Tapped<S>& c) {
  const Index read = c.images * c.places * c.window * c.inputs;
  if (!c.filters) {
    const int shares = share_count(machine, c.images, read);
    // Finding the runs takes as long as gathering a few planes without them.
    if (c.position_stride == 1 && c.window > 1 && c.images * c.inputs >= 8) {
      return gather_runs(machine, shares, c);
    }
    for_each_share(machine, shares, c.images, [&](int, Index start, Index stop) {
      loops_of<S>(machine).gather_taps(c, start, stop);
    });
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
