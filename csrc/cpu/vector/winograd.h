// 3 x 3 convolution by Winograd's F(4 x 4, 3 x 3) (Lavin and Gray, arXiv:1509.09308).
//
// A 4 x 4 patch of outputs comes from a 6 x 6 patch of inputs with 36 products for each pair of
// channels, not 144. Inputs and filters are transformed into 36 planes, each plane is one matrix
// product, and the results are transformed back. Vectors run along the channels.
#pragma once

#include "simd.h"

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

void filter_planes(const Convolution& c, Index start, Index stop) {
  const Index plane = plane_size(c.inputs, c.outputs);
  for (Index at = start * c.outputs; at < stop * c.outputs; at += kLanes<float>) {
    Floats u[kPlanes];
    for (int i = 0; i < 3; ++i) {
      for (int j = 0; j < 3; ++j) {
        u[6 * i + j] = load(c.filters + (3 * i + j) * c.inputs * c.outputs + at);
      }
    }
    for (int j = 0; j < 3; ++j) transform_filter(u + j, u + j, 6);
    for (int i = 0; i < 6; ++i) transform_filter(u + 6 * i, u + 6 * i, 1);
    for (int p = 0; p < kPlanes; ++p) store(c.planes + p * plane + at, u[p]);
  }
}

// Where a patch's outputs begin. Its inputs begin one row and one column earlier.
struct Corner {
  Index image, row, column;
};

inline Corner corner_of(const Convolution& c, Index patch) {
  const Index across = block_count(c.width, 4), down = block_count(c.height, 4);
  return {patch / across / down, patch / across % down * 4, patch % across * 4};
}

inline void gather_patch(const Convolution& c, Corner at, float* out, Index plane) {
  const float* image = c.x + at.image * c.height * c.width * c.inputs;
  for (Index channel = 0; channel < c.inputs; channel += kLanes<float>) {
    Floats d[kPlanes];
    FASTLIN_UNROLL for (int i = 0; i < 6; ++i) {
      FASTLIN_UNROLL for (int j = 0; j < 6; ++j) {
        const Index row = at.row + i - 1, column = at.column + j - 1;
        const bool inside = row >= 0 && row < c.height && column >= 0 && column < c.width;
        d[6 * i + j] =
            inside ? load(image + (row * c.width + column) * c.inputs + channel) : Floats{};
      }
      transform_input(d + 6 * i, 1);
    }
    FASTLIN_UNROLL for (int j = 0; j < 6; ++j) transform_input(d + j, 6);
    for (int p = 0; p < kPlanes; ++p) store(out + p * plane + channel, d[p]);
  }
}

inline void scatter_patch(const Convolution& c, Corner at, const float* in, Index plane) {
  float* image = c.out + at.image * c.height * c.width * c.outputs;
  for (Index channel = 0; channel < c.outputs; channel += kLanes<float>) {
    Floats m[kPlanes];
    for (int p = 0; p < kPlanes; ++p) m[p] = load(in + p * plane + channel);
    FASTLIN_UNROLL for (int j = 0; j < 6; ++j) transform_output(m + j, 6);
    for (int i = 0; i < 4 && at.row + i < c.height; ++i) {
      transform_output(m + 6 * i, 1);
      for (int j = 0; j < 4 && at.column + j < c.width; ++j) {
        float* to = image + ((at.row + i) * c.width + at.column + j) * c.outputs + channel;
        store(to, c.add ? load(to) + m[6 * i + j] : m[6 * i + j]);
      }
    }
  }
}

// out (Rows, Wide vectors) = a (Rows, depth) b (depth, Wide vectors), in registers.
template <int Rows, int Wide>
inline void multiply_block(const float* a, const float* b, float* out, Index depth, Index width) {
  Floats sums[Rows][Wide] = {};
  for (Index k = 0; k < depth; ++k) {
    Floats row[Wide];
    FASTLIN_UNROLL for (int j = 0; j < Wide; ++j) row[j] = load(b + k * width + j * kLanes<float>);
    FASTLIN_UNROLL for (int i = 0; i < Rows; ++i) {
      FASTLIN_UNROLL for (int j = 0; j < Wide; ++j) sums[i][j] += a[i * depth + k] * row[j];
    }
  }
  FASTLIN_UNROLL for (int i = 0; i < Rows; ++i) {
    FASTLIN_UNROLL for (int j = 0; j < Wide; ++j) {
      store(out + i * width + j * kLanes<float>, sums[i][j]);
    }
  }
}

void convolve_patches(const Convolution& c, Index start, Index stop, float* scratch) {
  const Index in_plane = plane_size(kPatches, c.inputs), out_plane = plane_size(kPatches, c.outputs);
  float *inputs = scratch, *outputs = scratch + kPlanes * in_plane;
  for (Index first = start; first < stop; first += kPatches) {
    const Index count = stop - first < kPatches ? stop - first : kPatches;
    for (Index n = 0; n < count; ++n) {
      gather_patch(c, corner_of(c, first + n), inputs + n * c.inputs, in_plane);
    }
    for (int p = 0; p < kPlanes; ++p) {
      const float* filters = c.planes + p * plane_size(c.inputs, c.outputs);
      in_blocks<kRegisters / 8>(0, c.outputs / kLanes<float>, [&](Index vector, auto wide) {
        const Index column = vector * kLanes<float>;
        in_blocks<6>(0, count, [&](Index n, auto rows) {
          multiply_block<decltype(rows)::value, decltype(wide)::value>(
              inputs + p * in_plane + n * c.inputs, filters + column,
              outputs + p * out_plane + n * c.outputs + column, c.inputs, c.outputs);
        });
      });
    }
    for (Index n = 0; n < count; ++n) {
      scatter_patch(c, corner_of(c, first + n), outputs + n * c.outputs, out_plane);
    }
  }
}

}  // namespace
}  // namespace fastlin
