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
// The other operand is read in place if its positions are at most kNear entries apart.
constexpr Index kPanelColumns = 512, kPanelDepth = 256, kNear = 48;
// The rows that meet a panel in the registers.
constexpr int kPanelRows = 6;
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

// How an OuterSums is cut: into `chunks` of its rows, and blocks of so many `columns`, which are
// whole groups, and of so much `depth`.
struct Blocking {
  Index chunks, columns, depth;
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

// The same `width` columns of two sets of rows.
template <class S>
struct Paired {
  Matrix<const S> mine, theirs;
  Index width;
};

// Each two of the `count` pairs are a layer, whose share of out (rows, columns) is the entrywise
// product of their dot products. If the second has no width, the share is the first's alone.
template <class S>
struct Cross {
  Matrix<S> out;
  const Paired<S>* pairs;
  Index count, rows, columns;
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

// Cotangents `g` (copies, rows, width) of a layer norm, whose normalised input is `unit` (rows,
// width). `out` gets those of its input. All are dense, and `weight` may be null.
template <class S>
struct Normalised {
  S* out;
  const S *g, *unit, *rstd, *weight;
  Index copies, rows, width;
  bool centred;
};

// An array (copies, examples, heads, positions, entries), whose entries have unit stride.
template <class T>
struct Heads {
  T* data;
  Index copy, example, head, position;
};

// Backward, `g` has `copies` cotangents of `out`, and their shares are added to `dq`, `dk` and `dv`.
// Forward, those three are tangents, or null for zero, and `g` is written; `out` and `logsumexp`
// are not read. The mask's entries are the keys, and its data may be null.
template <class S>
struct Attention {
  Heads<const S> q, k, v, out, logsumexp, mask;
  Heads<S> g, dq, dk, dv;
  Index copies, examples, heads, queries, keys, width, value_width;
  bool causal;
  S scale;
};

// Matrices (example, output, position, `width`), whose entries take `signs` and are folded to
// `length`, which is at most `width`. Outputs that share one matrix have a stride of zero.
template <class R>
struct Side {
  Factor<R> values;
  const R* signs;
  Index width, length;
};

// An array (example, position).
template <class T>
struct ByPosition {
  const T* data;
  Index example, position;
};

template <class R>
struct RowSketch {
  Side<R> rows;
  ByPosition<R> row_signs;
  ByPosition<Index> shifts;
  Index positions;
};

// There is a shift for each place of the folded left.
template <class R>
struct ProductSketch {
  Side<R> left, right;
  const Index* shifts;
  Index positions;
};

// The positions [start, stop) of one example's `outputs`, from `output`. Each has a row of `out`.
template <class S>
struct Piece {
  Matrix<S> out;
  Index example, output, outputs, start, stop;
};

// Whether a product has so few positions that its pieces count the folded left's places instead.
static constexpr bool cut_by_rows(Index positions) { return positions < 64; }

// How many positions of a product are folded at a time, to `lengths` places on both sides together.
static constexpr Index sketch_depth(Index positions, Index lengths) {
  const Index most = lengths <= 4096 ? kPanelDepth : kPanelDepth / 8;
  return positions < most ? positions : most;
}

// The most positions that are folded before they are transposed.
constexpr Index kStaged = 64;

// Rows that are an odd number of cache lines apart stay out of each other's cache sets.
template <class S>
static constexpr Index odd_lines(Index count) {
  constexpr Index kLine = kLineBytes / sizeof(S);
  return ((count + kLine - 1) / kLine | 1) * kLine;
}

// Room for `depth` folded positions, with either axis first.
template <class S>
static constexpr Index folded_size(Index depth, Index length) {
  return (depth > 1 ? odd_lines<S>(depth) : 1) * odd_lines<S>(length);
}

template <class S, class R>
struct SketchLoops {
  void (*rows)(const RowSketch<R>&, const Piece<S>&, S* scratch);
  void (*products)(const ProductSketch<R>&, const Piece<S>&, S* scratch);
};

// Dense blocks, (layers, rows, width). The entries of each from `size` on wrap round to its start.
// A block counts as at least `floor` times as long as its row's longest.
template <class S>
struct UnitBlocks {
  const S* data;
  Index layers, rows, width, size;
  double floor;
};

// The positions of an image whose channels are moved last at a time.
constexpr Index kTransposed = 256;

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
  void (*outer_sums)(const OuterSums<S>&, Blocking, Index start, Index stop, S* scratch);
  void (*factored_products)(const Factored<S>&, Index start, Index stop, S* scratch, double* sums);
  void (*factored_cross)(const Cross<S>&, Index start, Index stop, S* scratch);
  void (*entry_sums)(const OuterSums<S>&, Index start, Index stop);
  bool (*is_zero)(const S* from, Index count, Index step);
  void (*layer_norm_vjp)(const Normalised<S>&, Index start, Index stop);
  void (*channels_last)(const S* x, Index channels, Index positions, Index start, Index stop, S*);
  void (*gather_taps)(const Tapped<S>&, Index start, Index stop);
  void (*convolve_taps)(const Tapped<S>&, Index start, Index stop, S* scratch);
  // It packs the tangents of the keys and values of `together` copies at a time.
  void (*attention_jvp)(const Attention<S>&, Index together, Index start, Index stop, S* scratch);
  void (*attention_vjp)(const Attention<S>&, Index start, Index stop, S* scratch);
  SketchLoops<S, S> sketch;
  // Writes one row's sum to `out`. `lengths` has room for a number for each layer.
  void (*sketch_units)(const UnitBlocks<S>&, Index row, double* lengths, S* out);
};

// A 3 x 3 convolution with stride 1 and padding 1, on dense arrays with channels last. Both counts
// of channels are multiples of 16. A filter's nine taps are dense, and filters lie `by_input` and
// `by_output` apart. `planes` has room for the transformed filters of the `count` output channels
// from `first`, which are those that are computed.
struct Convolution {
  float* out;
  const float *x, *filters;
  Index by_input, by_output, height, width, inputs, outputs;
  bool add;
  float* planes;
  Index first, count;
};

// Each example's gradient of such a convolution's filters, for each of several cotangents. `g` is
// dense, (cotangents, examples, height, width, outputs). The rest is as in a RowSketch, whose rows
// are the output channels and are the same for all examples.
struct FilterSketch {
  const float *g, *x;
  Index examples, height, width, inputs, outputs;
  const float *row_signs, *signs;
  const Index* shifts;
  Index length;
};

// A transformed patch has kPlanes entries, and kPatches of them are multiplied at a time. A
// gradient sums kSummed patches at a time, for kFilters output channels.
constexpr Index kPlanes = 36, kPatches = 24, kSummed = 64, kFilters = 16;

// One cache line longer than its entries, or all the planes would fall in the same cache sets.
static constexpr Index plane_size(Index rows, Index columns) { return rows * columns + 16; }

struct Variant {
  const char* name;
  Loops<float> f32;
  Loops<double> f64;
  SketchLoops<float, BFloat16> bf16_sketch;
  void (*widen)(const BFloat16* in, Index count, float* out);
  void (*hyperbolic_tangents)(const float* x, Index count, float* out);
  // Transforms the filters of input channels [start, stop).
  void (*filter_planes)(const Convolution&, Index start, Index stop);
  // Computes the 4 x 4 patches of output [start, stop).
  void (*convolve_patches)(const Convolution&, Index start, Index stop, float* scratch);
  // The piece's positions are patches.
  void (*sketch_patches)(const FilterSketch&, const Piece<float>&, float* scratch);
};

namespace variants {
extern const Variant baseline, avx2, avx512;
}

}  // namespace fastlin
