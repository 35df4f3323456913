// The inner loops, compiled once for each instruction set and reached through a table.
#pragma once

#include "types.h"

namespace fastlin {

// The inner loops take whole groups of columns, so that none of them needs a remainder.
constexpr Index kGroup = 64;
static constexpr Index whole_groups(Index count) { return (count + kGroup - 1) / kGroup * kGroup; }
// Noise comes in blocks of this many entries, which start at its multiples.
constexpr Index kNoiseBlock = 256;

constexpr Index kLineBytes = 64;

struct Run {
  const char *start, *stop;
};

// The memory that the next tile will read.
struct Upcoming {
  const Run* runs;
  Index count;
};

// The same `columns`, a multiple of kGroup, of the state and of the rows.
template <class S>
struct Tile {
  Matrix<S> offsets, velocity;
  Matrix<const S> rows;
  Index samples, row_count, columns;
  Upcoming upcoming;
};

// The dense (samples, row_count) coefficients and the two scalars of an update.
template <class S>
struct Update {
  const S* first;
  const S* second;
  S a, b;
};

// Packed panels cover at most kPanelColumns x kPanelDepth entries, and fit the second-level cache.
// They meet kChunk rows of the other operand at a time.
constexpr Index kPanelColumns = 512, kPanelDepth = 256, kChunk = 48;
// The most positions that one pass over a factored layer's state serves.
constexpr Index kPositions = 256;

// A stack of matrices, (outer, inner, position, entry), with a stride for each axis.
template <class S>
struct Factor {
  const S* data;
  Index outer, inner, position, entry;
};

// With `coefficients`, (inner, examples x outputs), the left operand is a mixture, example by
// example, of `outputs` matrices along its inner axis. Their entries have unit stride.
template <class S>
struct Mixing {
  const S* coefficients;
  Index stride, outputs, positions;
};

// Each of out (outer, inner, rows, columns) is set to, or gains, left' right over `depth` positions.
template <class S>
struct OuterSums {
  S* out;
  Index out_outer, out_inner, out_row;
  Factor<S> left, right;
  Index outer, inner, rows, columns, depth;
  bool add;
  Mixing<S> mixing;
};

// Weights (samples, height, width); `left` (outputs, examples, positions, height), dense after its
// first axis; and dense `right` (examples, positions, width).
template <class S>
struct Factored {
  const S* weights;
  Index sample_stride, row_stride;
  const S *left, *right;
  Index samples, outputs, examples, positions, height, width;
  Index output_stride;
};

// `x` is (images, inputs, positions). Tap w of output place q reads position taps[q, w], or zero if
// that is negative. `filters` is (window, inputs, outputs). All but `x` are dense.
template <class S>
struct Tapped {
  S* out;
  const S* x;
  Index image_stride, channel_stride, position_stride;
  const Index* taps;
  const S* filters;
  Index images, inputs, positions, places, window, outputs;
};

// An array (copies, examples, heads, positions, entries), whose entries have unit stride.
template <class T>
struct Heads {
  T* data;
  Index copy, example, head, position;
};

// `g` has `copies` cotangents of `out`. Their shares are added to `dq`, `dk` and `dv`. The mask's
// entries are the keys, and its data may be null.
template <class S>
struct Attention {
  Heads<const S> g, q, k, v, out, logsumexp, mask;
  Heads<S> dq, dk, dv;
  Index copies, examples, heads, queries, keys, width, value_width;
  bool causal;
  S scale;
};

// Room for one entry of each image that is convolved at once.
constexpr Index kImageBytes = 128;

template <class S>
struct Loops {
  // To the dense `sums` add D J' and, if there is a velocity, V J' and the lower triangle of J J'.
  void (*products)(const Tile<S>&, double* sums);
  // D += first J.
  void (*accumulate)(const Tile<S>&, const Update<S>&);
  // V = V + first J, then D += a V and V = b V.
  void (*step)(const Tile<S>&, const Update<S>&);
  // D += a V + first J, then V = b V + second J.
  void (*block_update)(const Tile<S>&, const Update<S>&);
  // D += a V, then V *= b.
  void (*advance)(const Tile<S>&, const Update<S>&);
  // The kNoiseBlock entries from index `block` * kNoiseBlock.
  void (*normal_block)(NoiseKey key, uint64_t block, S deviation, S* out);
  // Each of these does the items [start, stop) of its job.
  void (*outer_sums)(const OuterSums<S>&, Index start, Index stop, S* scratch);
  void (*factored_products)(const Factored<S>&, Index start, Index stop, S* scratch, double* sums);
  void (*entry_sums)(const OuterSums<S>&, Index start, Index stop);
  void (*gather_taps)(const Tapped<S>&, Index start, Index stop);
  void (*convolve_taps)(const Tapped<S>&, Index start, Index stop, S* scratch);
  void (*attention_vjp)(const Attention<S>&, Index start, Index stop, S* scratch);
};

// A 3 x 3 convolution with stride 1 and padding 1, on dense arrays with channels last. Both counts
// of channels are multiples of 16. `planes` is room for the transformed filters.
struct Convolution {
  float* out;
  const float *x, *filters;
  Index height, width, inputs, outputs;
  bool add;
  float* planes;
};

// A transformed patch has kPlanes entries, and kPatches of them are multiplied at a time.
constexpr Index kPlanes = 36, kPatches = 24;

// One cache line longer than its entries, or all the planes would fall in the same cache sets.
static constexpr Index plane_size(Index rows, Index columns) { return rows * columns + 16; }

struct Variant {
  const char* name;
  Loops<float> f32;
  Loops<double> f64;
  void (*widen)(const BFloat16* in, Index count, float* out);
  // Transforms the filters of input channels [start, stop).
  void (*filter_planes)(const Convolution&, Index start, Index stop);
  // Computes the 4 x 4 patches of output [start, stop).
  void (*convolve_patches)(const Convolution&, Index start, Index stop, float* scratch);
};

namespace variants {
extern const Variant baseline, avx2, avx512;
}

}  // namespace fastlin
