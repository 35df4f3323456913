// The table FASTLIN_VARIANT, which is the only symbol that this object exports.
#include "attention.h"
#include "cross.h"
#include "entrywise.h"
#include "factored.h"
#include "normal.h"
#include "outer.h"
#include "products.h"
#include "sketch.h"
#include "sums.h"
#include "taps.h"
#include "updates.h"
#include "winograd.h"

namespace fastlin {
namespace {

void widen(const BFloat16* in, Index count, float* out) {
  for (Index j = 0; j < count; ++j) out[j] = bit_cast<float>(uint32_t(in[j]) << 16);
}

template <class S, class R>
constexpr SketchLoops<S, R> kSketchLoops = {sketch_rows<S, R>, sketch_products<S, R>};

template <class S>
constexpr Loops<S> kLoops = {
    products<S>,
    update_tile<S, Rule::kAccumulate>,
    update_tile<S, Rule::kStep>,
    update_tile<S, Rule::kBlock>,
    advance<S>,
    normal_block<S>,
    outer_sums<S>,
    factored_products<S>,
    factored_cross<S>,
    entry_sums<S>,
    is_zero<S>,
    layer_norm_vjp<S>,
    channels_last<S>,
    gather_taps<S>,
    convolve_taps<S>,
    attention_jvp<S>,
    attention_vjp<S>,
    kSketchLoops<S, S>,
    sketch_units<S>,
};

}  // namespace

const Variant variants::FASTLIN_VARIANT = {
    kName, kLoops<float>, kLoops<double>, kSketchLoops<float, BFloat16>,
    widen, hyperbolic_tangents, filter_planes, convolve_patches, sketch_patches};

}  // namespace fastlin
