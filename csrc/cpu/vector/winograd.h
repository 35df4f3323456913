// 3 x 3 convolution by Winograd's F(4 x 4, 3 x 3) (Lavin and Gray, arXiv:1509.09308).
//
// A 4 x 4 patch of outputs comes from a 6 x 6 patch of inputs with 36 products for each pair of
// channels, not 144. Inputs and filters are transformed into 36 planes, each plane is one matrix
// product, and the results are transformed back. Vectors run along the channels.
//
// The filters' gradient is the transpose of that: cotangents take the transposed transform of the
// outputs, and each plane's sum over the patches takes the transposed transform of the filters.
#pragma once

#include "sketch.h"

namespace fastlin {
namespace {

using Floats = Vector<float>;

// Each of the three transforms acts on one axis, whose entries are `step` vectors apart.
inline void transform_filter(const Floats* g, Floats* u, int step) {
  const Floats g0 = g[0], g1 = g[step], g2 = g[2 * step];
  const Floats even = g0 * (1.f / 24) + g2 * (1.f / 6), odd = g1 * (1.f / 12);
  u[0] = g0 * 0.25f;
  u[step] = (g0 + g2 + g1) * (-1.f / 6);
  u[2 * step] = (g0 + g2 - g1) * (-1.f / 6);
  u[3 * step] = even + odd;
  u[4 * step] = even - odd;
  u[5 * step] = g2;
}

inline void transform_input(Floats* d, int step) {
  const Floats d0 = d[0], d1 = d[step], d2 = d[2 * step], d3 = d[3 * step], d4 = d[4 * step];
  const Floats near_even = d4 - 4.f * d2, near_odd = d3 - 4.f * d1;
  const Floats far_even = d4 - d2, far_odd = 2.f * (d3 - d1);
  d[0] = 4.f * d0 - 5.f * d2 + d4;
  d[step] = near_even + near_odd;
  d[2 * step] = near_even - near_odd;
  d[3 * step] = far_even + far_odd;
  d[4 * step] = far_even - far_odd;
  d[5 * step] += 4.f * d1 - 5.f * d3;
}

inline void transform_output(Floats* m, int step) {
  const Floats near_sum = m[step] + m[2 * step], near_gap = m[step] - m[2 * step];
  const Floats far_sum = m[3 * step] + m[4 * step], far_gap = m[3 * step] - m[4 * step];
  m[0] += near_sum + far_sum;
  m[step] = near_gap + 2.f * far_gap;
  m[2 * step] = near_sum + 4.f * far_sum;
  m[3 * step] = near_gap + 8.f * far_gap + m[5 * step];
}

inline void transform_cotangent(Floats* m, int step) {
  const Floats g0 = m[0], g1 = m[step], g2 = m[2 * step], g3 = m[3 * step];
  const Floats near_even = g0 + g2, near_odd = g1 + g3;
  const Floats far_even = g0 + 4.f * g2, far_odd = 2.f * g1 + 8.f * g3;
  m[step] = near_even + near_odd;
  m[2 * step] = near_even - near_odd;
  m[3 * step] = far_even + far_odd;
  m[4 * step] = far_even - far_odd;
  m[5 * step] = g3;
}

inline void transform_gradient(Floats* u, int step) {
  const Floats near_sum = (u[step] + u[2 * step]) * (-1.f / 6), far_sum = u[3 * step] + u[4 * step];
  u[0] = u[0] * 0.25f + near_sum + far_sum * (1.f / 24);
  u[step] = (u[2 * step] - u[step]) * (1.f / 6) + (u[3 * step] - u[4 * step]) * (1.f / 12);
  u[2 * step] = near_sum + far_sum * (1.f / 6) + u[5 * step];
}

constexpr Index kLine = kLineBytes / sizeof(float), kPanel = kPanelVectors * kLanes<float>;

// Transforms the filters at `from` for a vector of outputs. Their planes lie `plane` apart.
inline void filter_vector(const float* from, Index by_output, float* to, Index plane) {
  float taps[9 * kLanes<float>];
  FASTLIN_UNROLL for (int k = 0; k < kLanes<float>; k += 4, from += 4 * by_output) {
    transpose_4x4(from, by_output, taps + k, kLanes<float>);
    transpose_4x4(from + 4, by_output, taps + 4 * kLanes<float> + k, kLanes<float>);
    FASTLIN_UNROLL for (int i = 0; i < 4; ++i) {
      taps[8 * kLanes<float> + k + i] = from[8 + i * by_output];
    }
  }
  Floats u[kPlanes];
  FASTLIN_UNROLL for (int at = 0; at < 9; ++at) {
    u[at / 3 * 6 + at % 3] = load(taps + at * kLanes<float>);
  }
  FASTLIN_UNROLL for (int j = 0; j < 3; ++j) transform_filter(u + j, u + j, 6);
  FASTLIN_UNROLL for (int i = 0; i < 6; ++i) {
    transform_filter(u + 6 * i, u + 6 * i, 1);
    FASTLIN_UNROLL for (int j = 0; j < 6; ++j, to += plane) store(to, u[6 * i + j]);
  }
}

// The panels of all planes lie in the order in which they are read. Filters are taken in squares,
// while the next square's are fetched, since either of their strides may be long.
void filter_planes(const Convolution& c, Index start, Index stop) {
  const Index plane = plane_size(c.inputs, kPanel);
  const Index far = c.by_input > c.by_output ? c.by_input : c.by_output;
  for (Index top = start; top < stop; top += kLanes<float>) {
    for (Index column = 0; column < c.count; column += kLanes<float>) {
      const Index left = column / kPanel * kPanel, wide = smaller(kPanel, c.count - left);
      const float* from = c.filters + top * c.by_input + (c.first + column) * c.by_output;
      const float* next = from + kLanes<float> * c.by_output;
      if (column + kLanes<float> == c.count) {
        next += kLanes<float> * c.by_input - c.count * c.by_output;
      }
      float* to = c.planes + left / kPanel * kPlanes * plane + top * wide + column - left;
      for (Index i = 0; i < smaller(kLanes<float>, stop - top); ++i) {
        for (Index j = 0; j < 9 * kLanes<float>; j += kLine) __builtin_prefetch(next + i * far + j);
        filter_vector(from + i * c.by_input, c.by_output, to + i * wide, plane);
      }
    }
  }
}

// A stack of images, (images, height, width, channels).
struct Images {
  Index height, width, channels;
};

// Where a patch's outputs begin, as a pixel of the stack. Its inputs begin a row and a column earlier.
struct Corner {
  Index pixel, row, column;
};

inline Corner corner_of(Images of, Index patch) {
  const Index across = block_count(of.width, 4), down = block_count(of.height, 4);
  const Index row = patch / across % down * 4, column = patch % across * 4;
  return {(patch / across / down * of.height + row) * of.width + column, row, column};
}

// Transforms `count` channels of a patch, of inputs if Size is 6 and of cotangents if it is 4.
template <int Size>
inline void gather_patch(const float* from, Images of, Corner at, Index count, float* out,
                         Index plane) {
  constexpr int kBefore = (Size - 4) / 2;
  constexpr auto transform = Size == 6 ? transform_input : transform_cotangent;
  bool rows[Size], columns[Size];
  FASTLIN_UNROLL for (int i = 0; i < Size; ++i) {
    rows[i] = uint64_t(at.row + i - kBefore) < uint64_t(of.height);
    columns[i] = uint64_t(at.column + i - kBefore) < uint64_t(of.width);
  }
  for (Index channel = 0; channel < count; channel += kLanes<float>) {
    Floats d[kPlanes];
    FASTLIN_UNROLL for (int i = 0; i < Size; ++i) {
      const Index first = (at.pixel + (i - kBefore) * of.width - kBefore) * of.channels + channel;
      FASTLIN_UNROLL for (int j = 0; j < Size; ++j) {
        d[6 * i + j] = rows[i] && columns[j] ? load(from + (first + j * of.channels)) : Floats{};
      }
      transform(d + 6 * i, 1);
    }
    FASTLIN_UNROLL for (int j = 0; j < 6; ++j) {
      transform(d + j, 6);
      FASTLIN_UNROLL for (int i = 0; i < 6; ++i) {
        store(out + (6 * i + j) * plane + channel, d[6 * i + j]);
      }
    }
  }
}

inline void scatter_patch(const float* in, Index plane, Index count, Images of, Corner at,
                          float* out, bool add) {
  for (Index channel = 0; channel < count; channel += kLanes<float>) {
    Floats m[kPlanes];
    FASTLIN_UNROLL for (int j = 0; j < 6; ++j) {
      FASTLIN_UNROLL for (int i = 0; i < 6; ++i) {
        m[6 * i + j] = load(in + (6 * i + j) * plane + channel);
      }
      transform_output(m + j, 6);
    }
    FASTLIN_UNROLL for (int i = 0; i < 4; ++i) {
      transform_output(m + 6 * i, 1);
      FASTLIN_UNROLL for (int j = 0; j < 4; ++j) {
        if (at.row + i >= of.height || at.column + j >= of.width) continue;
        float* to = out + (at.pixel + i * of.width + j) * of.channels + channel;
        store(to, add ? load(to) + m[6 * i + j] : m[6 * i + j]);
      }
    }
  }
}

// `out` (Rows, Wide vectors) is `rows` times a panel. Each step also fetches a line, from `ahead` on.
template <int Rows, int Wide>
__attribute__((noinline)) void multiply_block(const float* rows, Index down, Index across,
                                              const float* panel, Index depth, float* out,
                                              const float* ahead) {
  Floats sums[Rows][Wide] = {};
  for (Index k = 0; k < depth; ++k, rows += across, panel += Wide * kLanes<float>) {
    __builtin_prefetch(ahead + k * (Wide * kLanes<float> / 4), 0, 2);
    multiply_panel(rows, down, across, panel, 1, sums);
  }
  FASTLIN_UNROLL for (int i = 0; i < Rows; ++i) {
    FASTLIN_UNROLL for (int j = 0; j < Wide; ++j) {
      store(out + i * kPanel + j * kLanes<float>, sums[i][j]);
    }
  }
}

// Each plane of `out` (count, kPanel) is that of `rows` times that of `panels`. Four blocks of rows
// fetch the next plane's panel between them, and `between` is called after each plane.
template <int Wide, class Between>
inline void multiply_planes(const float* rows, Index plane, Index down, Index across, Index count,
                            const float* panels, Index panel_plane, Index depth, float* out,
                            Index out_plane, Between between) {
  for (int p = 0; p < kPlanes; ++p, rows += plane, panels += panel_plane, out += out_plane) {
    in_blocks<kPanelRows>(0, count, [&](Index n, auto tall) {
      const float* ahead = panels + panel_plane + n / kPanelRows * depth * Wide * kLanes<float> / 4;
      multiply_block<decltype(tall)::value, Wide>(rows + n * down, down, across, panels, depth,
                                                  out + n * kPanel, ahead);
      between();
    });
  }
}

// Fetches the lines of [from, stop), a few at each call.
struct Fetcher {
  const float *from, *stop;
  Index lines;

  void operator()() {
    for (Index i = 0; i < lines && from < stop; ++i, from += kLine) __builtin_prefetch(from, 0, 2);
  }
};

// A Fetcher, in `calls`, of about the pixels that the patches [start, stop) add to those before.
inline Fetcher pixels_of(const float* data, Images of, Index start, Index stop, Index calls) {
  const auto edge = [&](Index patch) {
    const Corner at = corner_of(of, patch);
    const Index rows = at.column ? smaller(5, of.height - at.row) : 0;
    return data + (at.pixel - at.column + rows * of.width) * of.channels;
  };
  return {edge(start), edge(stop), block_count(edge(stop) - edge(start), calls * kLine)};
}

void convolve_patches(const Convolution& c, Index start, Index stop, float* scratch) {
  const Images in = {c.height, c.width, c.inputs}, out = {c.height, c.width, c.outputs};
  const Index down = c.inputs + kLine, in_plane = plane_size(kPatches, down);
  const Index out_plane = plane_size(kPatches, kPanel), filters = plane_size(c.inputs, kPanel);
  float *inputs = scratch, *outputs = scratch + kPlanes * in_plane;
  for (Index first = start; first < stop; first += kPatches) {
    const Index count = smaller(kPatches, stop - first), next = first + count;
    const Index calls = kPlanes * block_count(count, kPanelRows) * block_count(c.count, kPanel);
    Fetcher read = pixels_of(c.x, in, next, smaller(next + kPatches, stop), calls);
    Fetcher written = pixels_of(c.out, out, first, next, calls / block_count(c.count, kPanel));
    if (c.count < c.outputs) written.lines = 0;
    Corner corners[kPatches];
    for (Index n = 0; n < count; ++n) {
      corners[n] = corner_of(in, first + n);
      gather_patch<6>(c.x, in, corners[n], c.inputs, inputs + n * down, in_plane);
    }
    for_each_panel<float>(c.count, [&](Index column, auto wide) {
      constexpr int kWide = decltype(wide)::value;
      multiply_planes<kWide>(inputs, in_plane, down, 1, count,
                             c.planes + column / kPanel * kPlanes * filters, filters, c.inputs,
                             outputs, out_plane, [&] { read(), written(); });
      for (Index n = 0; n < count; ++n) {
        scatter_patch(outputs + n * kPanel, out_plane, kWide * kLanes<float>, out, corners[n],
                      c.out + c.first + column, c.add);
      }
    });
  }
}

// Writes `count` channels of one filter's gradient to `to`, in the order (channel, tap).
inline void write_gradient(const float* in, Index plane, Index count, float* to) {
  float taps[9 * kPanel];
  for (Index channel = 0; channel < count; channel += kLanes<float>) {
    Floats u[kPlanes];
    FASTLIN_UNROLL for (int j = 0; j < 6; ++j) {
      FASTLIN_UNROLL for (int i = 0; i < 6; ++i) {
        u[6 * i + j] = load(in + (6 * i + j) * plane + channel);
      }
      transform_gradient(u + j, 6);
    }
    FASTLIN_UNROLL for (int i = 0; i < 3; ++i) {
      transform_gradient(u + 6 * i, 1);
      FASTLIN_UNROLL for (int j = 0; j < 3; ++j) {
        store(taps + (3 * i + j) * kPanel + channel, u[6 * i + j]);
      }
    }
  }
  for (Index channel = 0; channel < count; channel += 4, to += 36) {
    transpose_4x4(taps + channel, kPanel, to, 9);
    transpose_4x4(taps + 4 * kPanel + channel, kPanel, to + 4, 9);
    FASTLIN_UNROLL for (int i = 0; i < 4; ++i) to[9 * i + 8] = taps[8 * kPanel + channel + i];
  }
}

// An example's inputs are transformed once for all its cotangents, and a few filters' gradients are
// hashed as soon as they are known.
void sketch_patches(const FilterSketch& p, const Piece<float>& piece, float* scratch) {
  const Images in = {p.height, p.width, p.inputs}, out = {p.height, p.width, p.outputs};
  const Index pixels = p.height * p.width, width = 9 * p.inputs;
  const Index most = even_block(piece.stop - piece.start, kSummed, 1);
  const Index in_plane = plane_size(most, kPanel), g_plane = plane_size(most, kFilters);
  const Index sums_plane = plane_size(kFilters, kPanel);
  const auto take = [&](Index size) { return (scratch += size) - size; };
  float* inputs = take(block_count(p.inputs, kPanel) * kPlanes * in_plane);
  float *cotangents = take(kPlanes * g_plane), *sums = take(kPlanes * sums_plane);
  float* gradients = take(kFilters * width);

  for (Index first = piece.start; first < piece.stop; first += most) {
    const Index depth = smaller(most, piece.stop - first);
    const auto panels = [&](Index column) { return inputs + column / kPanel * kPlanes * in_plane; };
    Corner corners[kSummed];
    for (Index n = 0; n < depth; ++n) {
      corners[n] = corner_of(in, first + n);
      for (Index column = 0; column < p.inputs; column += kPanel) {
        const Index wide = smaller(kPanel, p.inputs - column);
        gather_patch<6>(p.x + piece.example * pixels * p.inputs + column, in, corners[n], wide,
                        panels(column) + n * wide, in_plane);
      }
    }
    for (Index c = 0; c < piece.outputs; ++c) {
      const auto image = [&](Index c, Index example) {
        return p.g + ((piece.output + c) * p.examples + example) * pixels * p.outputs;
      };
      const bool last = c + 1 == piece.outputs;
      const Index calls = kPlanes * p.outputs / kPanelRows * block_count(p.inputs, kPanel);
      const float* g = image(c, piece.example);
      Fetcher next = pixels_of(last ? image(0, piece.example + 1) : image(c + 1, piece.example),
                               out, first, first + depth, calls);
      for (Index row = 0; row < p.outputs; row += kFilters) {
        for (Index n = 0; n < depth; ++n) {
          gather_patch<4>(g + row, out, corners[n], kFilters, cotangents + n * kFilters, g_plane);
        }
        for_each_panel<float>(p.inputs, [&](Index column, auto wide) {
          constexpr int kWide = decltype(wide)::value;
          multiply_planes<kWide>(cotangents, g_plane, 1, kFilters, kFilters, panels(column),
                                 in_plane, depth, sums, sums_plane, [&] { next(); });
          for (Index k = 0; k < kFilters; ++k) {
            write_gradient(sums + k * kPanel, sums_plane, kWide * kLanes<float>,
                           gradients + k * width + 9 * column);
          }
        });
        const Side<float> rows = {{gradients, 0, 0, width, 1}, p.signs, width, p.length};
        const Matrix<float> to = {piece.out.data + c * piece.out.stride, 0};
        sketch_rows<float, float>({rows, {p.row_signs + row, 0, 1}, {p.shifts + row, 0, 1}, 0},
                                  {to, 0, 0, 1, 0, kFilters}, scratch);
      }
    }
  }
}

}  // namespace
}  // namespace fastlin
