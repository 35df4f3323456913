// Convolutions of any geometry, given as a table of the position that each tap of a window reads.
#pragma once

#include "panels.h"

namespace fastlin {
namespace {

// Items are blocks of kTransposed positions of one image.
template <class S>
void channels_last(const S* x, Index channels, Index positions, Index start, Index stop, S* out) {
  const Index blocks = block_count(positions, kTransposed);
  for (Index item = start; item < stop; ++item) {
    const Index image = item / blocks * channels * positions, first = item % blocks * kTransposed;
    const Index count = smaller(kTransposed, positions - first);
    const S* from = x + image + first;
    S* to = out + image + first * channels;
    if (smaller(count, channels) < kLanes<S>) {
      pack(from, 1, positions, count, channels, to, channels, channels);
      continue;
    }
    // The last square on either axis may overlap the one before.
    for (Index c = 0; c < channels; c += kLanes<S>) {
      for (Index s = 0; s < count; s += kLanes<S>) {
        const Index i = smaller(c, channels - kLanes<S>), j = smaller(s, count - kLanes<S>);
        transpose_square(from + i * positions + j, positions, to + j * channels + i, channels);
      }
    }
  }
}

// One place's patch, from an image with its channels last. A few taps' pixels are transposed at once.
template <class S>
void gather_pixels(const Tapped<S>& c, const S* image, const Index* taps, S* to) {
  constexpr Index kTaps = 16, kChannels = 64;
  S pixels[kTaps * kChannels];
  for (Index first = 0; first < c.inputs; first += kChannels) {
    const Index channels = smaller(kChannels, c.inputs - first);
    for (Index top = 0; top < c.window; top += kTaps) {
      const Index count = smaller(kTaps, c.window - top);
      for (Index w = 0; w < count; ++w) {
        const Index tap = taps[top + w];
        pack(image + (tap < 0 ? 0 : tap) * c.position_stride + first, 0, 1, 1,
             tap < 0 ? 0 : channels, pixels + w * kChannels, kChannels, 0);
      }
      pack(pixels, 1, kChannels, channels, count, to + first * c.window + top, count, c.window);
    }
  }
}

// An item is one image.
template <class S>
void gather_taps(const Tapped<S>& c, Index start, Index stop) {
  S* __restrict to = c.out + start * c.places * c.inputs * c.window;
  const Index window = c.window, step = c.position_stride;
  for (Index image = start; image < stop; ++image) {
    for (Index place = 0; place < c.places; ++place) {
      const Index* __restrict taps = c.taps + place * window;
      if (c.channel_stride == 1 && c.inputs >= kLanes<S>) {
        gather_pixels(c, c.x + image * c.image_stride, taps, to);
        to += c.inputs * window;
        continue;
      }
      for (Index channel = 0; channel < c.inputs; ++channel, to += window) {
        const S* __restrict plane = c.x + image * c.image_stride + channel * c.channel_stride;
        for (Index w = 0; w < window; ++w) to[w] = taps[w] < 0 ? S(0) : plane[taps[w] * step];
      }
    }
  }
}

// Vectors run across the images, so none is left part empty however few the channels are. An item
// is kImageBytes' worth of images.
template <class S>
void convolve_taps(const Tapped<S>& c, Index start, Index stop, S* scratch) {
  constexpr Index kImages = kImageBytes / sizeof(S);
  constexpr int kWide = 2;
  constexpr Index kWidth = kWide * kLanes<S>;
  const Index results = c.outputs * c.places;
  S *x = scratch, *out = scratch + c.positions * c.inputs * kWidth;
  for (Index first = start * kImages; first < smaller(stop * kImages, c.images); first += kWidth) {
    const Index count = smaller(kWidth, c.images - first);
    for (Index channel = 0; channel < c.inputs; ++channel) {
      pack(c.x + first * c.image_stride + channel * c.channel_stride, c.position_stride,
           c.image_stride, c.positions, count, x + channel * kWidth, kWidth, c.inputs * kWidth);
    }
    in_blocks<kPanelRows>(0, c.outputs, [&](Index channel, auto tall) {
      constexpr int kRows = decltype(tall)::value;
      for (Index place = 0; place < c.places; ++place) {
        Vector<S> sums[kRows][kWide] = {};
        for (Index w = 0; w < c.window; ++w) {
          const Index tap = c.taps[place * c.window + w];
          if (tap < 0) continue;
          multiply_panel(c.filters + w * c.inputs * c.outputs + channel, 1, c.outputs,
                         x + tap * c.inputs * kWidth, c.inputs, sums);
        }
        FASTLIN_UNROLL for (int i = 0; i < kRows; ++i) {
          FASTLIN_UNROLL for (int j = 0; j < kWide; ++j) {
            store(out + ((channel + i) * c.places + place) * kWidth + j * kLanes<S>, sums[i][j]);
          }
        }
      }
    });
    for (Index at = 0; at < results; at += 64) {
      const Index length = smaller(64, results - at);
      pack(out + at * kWidth, 1, kWidth, count, length, c.out + first * results + at, length,
           results);
    }
  }
}

}  // namespace
}  // namespace fastlin
