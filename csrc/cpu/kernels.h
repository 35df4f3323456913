// The CPU kernels, as fastlin/_kernels/reference defines them. They trust their arguments.
//
// The state's type S is float or double. The rows' type R is S or, beside float, BFloat16.
#pragma once

#include <utility>
#include <vector>

#include "variant.h"

namespace fastlin {

// The variants that this processor can run, fastest first.
std::vector<const Variant*> supported_variants();

// Whether the kernels were built with OpenMP.
bool threaded();

// The vector code to run, and the most threads to run it on.
struct Machine {
  const Variant* variant;
  int threads;
};

// Disjoint (start, stop) ranges of the state's columns. The rows hold them side by side.
using Segments = std::vector<std::pair<Index, Index>>;

// What a sweep passes over. A null velocity or a row count of zero leaves that operand out.
template <class S, class R>
struct Operands {
  Matrix<S> offsets, velocity;
  Matrix<const R> rows;
  Index samples, row_count;
  const Segments& segments;
};

// Fills the dense `out`, row_count wide, with D J', then, if there is a velocity, V J' and J J'.
template <class S, class R>
void sweep_products(Machine, const Operands<S, R>&, S* out);

// The members of Loops that update the state.
enum class UpdateKind { kAccumulate, kStep, kBlockUpdate, kAdvance };

template <class S, class R>
void sweep_update(Machine, const Operands<S, R>&, UpdateKind, const Update<S>&);

// Row t of `out` gets the entries of sample key.sample + t, from `first_index`.
template <class S>
void fill_normal(Machine, Matrix<S> out, Index samples, Index width, NoiseKey key,
                 uint64_t first_index, S deviation);

template <class S>
void outer_sums(Machine, const OuterSums<S>&);

// As outer_sums with one row, in which the factors are multiplied entry by entry.
template <class S>
void entry_sums(Machine, const OuterSums<S>&);

// Fills the dense `out`, (samples, examples, outputs).
template <class S>
void factored_products(Machine, const Factored<S>&, S* out);

template <class S>
void factored_cross(Machine, const Cross<S>&);

// The dense factors, over all the batches, of a weight that lies from the state's column `start`.
template <class S>
struct Layer {
  Index start;
  const S *left, *right;
  Index positions, height, width;
};

// `count` batches of `examples` each. `rest` is the columns without rows, and `target` may be null.
template <class S>
struct Steps {
  std::vector<Layer<S>> layers;
  const Segments& rest;
  const S* target;
  Index count, examples, outputs;
  S lr, momentum;
};

// The operands' rows, which may be null, are those of all the batches. Fills `squares` (count).
template <class S>
void factored_steps(Machine, const Operands<S, S>&, const Steps<S>&, S* squares);

// Batch i is the rows from `bounds[i]` to `bounds[i + 1]`. Sample t < `targeted` fits the column
// t mod `outputs` of `targets`, and the others fit zero.
template <class S>
struct Batches {
  const std::vector<Index>& bounds;
  const S* targets;
  Index outputs, targeted;
  S lr, momentum;
};

// The operands' rows are those of all the batches, and their count is the most that are taken at
// once. Fills `squares` (batches, samples).
template <class S>
void feature_steps(Machine, const Operands<S, S>&, const Batches<S>&, S* squares);

// With filters, fills `out` (images, outputs, places) with the convolution. Without, fills `out`
// (images, places, inputs, window) with what each window reads.
template <class S>
void apply_taps(Machine, const Tapped<S>&);

// Copies `x` (images, channels, positions) to `out` (images, positions, channels). Both are dense.
template <class S>
void channels_last(Machine, const S* x, Index images, Index channels, Index positions, S* out);

// Windows of `size` along one axis of a plane, which is `length` long and has `places` of them.
struct PooledAxis {
  Index length, places, size, stride, padding;
};

// Fills `out` and `winners`, both (planes, places down, places across), with the greatest entry of
// each window of the dense `x` and its position in its plane. Ties and NaN go as in torch.
template <class S>
void max_pool(Machine, const S* x, Index planes, PooledAxis down, PooledAxis across, S* out,
              Index* winners);

void hyperbolic_tangents(Machine, const float* x, Index count, float* out);

template <class S>
void layer_norm_vjp(Machine, const Normalised<S>&);

// Fills `out` (examples, positions) with whether any copy of `g` has an entry there that is not 0.
template <class S>
void live_positions(Machine, Factor<S> g, Index examples, Index copies, Index positions,
                    Index width, bool* out);

// Sums `g` (copies, planes, places) into `out` (copies, planes, positions), at the positions
// `winners` (planes, places). All are dense.
template <class S>
void max_pool_vjp(Machine, const S* g, const Index* winners, S* out, Index copies, Index planes,
                  Index places, Index positions);

template <class S>
void attention_jvp(Machine, const Attention<S>&);

template <class S>
void attention_vjp(Machine, const Attention<S>&);

// An array (examples, outputs, width), whose rows have unit stride and do not overlap.
template <class S>
struct Sketch {
  S* data;
  Index example, output, examples, outputs, width;
};

// These three check their shifts. If one leaves the sketch, they write nothing and return false.
template <class S, class R>
bool sketch_rows(Machine, const Sketch<S>&, const RowSketch<R>&);

template <class S, class R>
bool sketch_products(Machine, const Sketch<S>&, const ProductSketch<R>&);

bool sketch_filters(Machine, const Sketch<float>&, const FilterSketch&);

// Writes to the dense `out`, (rows, size), the sum of each row's blocks at unit length.
template <class S>
void sketch_units(Machine, const UnitBlocks<S>&, S* out);

// Rows of `buckets` entries, which are multiplied in groups by the dense `mixer`, (group, group),
// and then read in `order`. A group has at most kGroup entries, and at most `buckets`.
template <class S>
struct Rings {
  Matrix<const S> rows;
  const S* mixer;
  const Index* order;
  Index count, buckets, group;
};

// Fills the dense `out`, (count, width), with the sums of every `width`th entry that is read.
template <class S>
void sketch_rings(Machine, const Rings<S>&, Index width, S* out);

// It sets the Convolution's `planes`, `first` and `count` itself.
void convolve_3x3(Machine, Convolution, Index images);

}  // namespace fastlin
