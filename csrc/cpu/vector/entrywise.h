// Work on activations that takes one pass over them.
#pragma once

#include "simd.h"

namespace fastlin {
namespace {

// e^x, flushed to zero where its products could be subnormal, which is slow.
inline Vector<float> exponential(Vector<float> x) {
  constexpr float kRounder = 3 << 22;  // adding it leaves the nearest integer in the lowest bits
  const Vector<float> zero = {}, bounded = x > 88.0f ? zero + 88.0f : x;
  const Vector<float> shifted = bounded * 1.44269504f + kRounder, n = shifted - kRounder;
  const Vector<float> r = bounded - n * 0.693145752f - n * 1.42860682e-6f;  // log 2, in two parts
  Vector<float> series = zero + 1.0f;
  FASTLIN_UNROLL for (int i = 7; i > 0; --i) series = series * r * (1.0f / i) + 1.0f;
  const auto power = bit_cast<Vector<float>>((bit_cast<Vector<uint32_t>>(shifted) + 127) << 23);
  return x < -60.0f ? zero : series * power;
}

inline Vector<double> exponential(Vector<double> x) {
  for (int i = 0; i < kLanes<double>; ++i) x[i] = __builtin_exp(x[i]);
  return x;
}

// tanh x, to within two units in the last place.
inline Vector<float> hyperbolic_tangent(Vector<float> x) {
  const Vector<uint32_t> bits = bit_cast<Vector<uint32_t>>(x), sign = bits & 0x80000000u;
  Vector<float> size = bit_cast<Vector<float>>(bits ^ sign);
  size = size > 10.0f ? Vector<float>{} + 10.0f : size;  // where the result has rounded to 1
  // Near zero the formula with e^2x cancels, so Lambert's continued fraction gives x - tanh x.
  const Vector<float> z = size * size, grown = exponential(size + size);
  const auto near = size < 1.0f;
  const Vector<float> above = near ? size * z * (3465.0f + z * (189.0f + z)) : Vector<float>{} + 2;
  const Vector<float> below = near ? 10395.0f + z * (4725.0f + z * (210.0f + z)) : grown + 1.0f;
  const Vector<float> result = (near ? size : Vector<float>{} + 1.0f) - above / below;
  return bit_cast<Vector<float>>(bit_cast<Vector<uint32_t>>(result) | sign);
}

inline void hyperbolic_tangents(const float* x, Index count, float* out) {
  Index j = 0;
  for (; j + kLanes<float> <= count; j += kLanes<float>) {
    store(out + j, hyperbolic_tangent(load(x + j)));
  }
  if (j < count) store_first(out + j, hyperbolic_tangent(load_first(x + j, count - j)), count - j);
}

// An item is one row, of every copy.
template <class S>
void layer_norm_vjp(const Normalised<S>& p, Index start, Index stop) {
  const Index whole = p.width / kLanes<S> * kLanes<S>, rest = p.width - whole;
  const auto full = [](const S* from) { return load(from); };
  const auto part = [&](const S* from) { return load_first(from, rest); };
  for (Index row = start; row < stop; ++row) {
    const S* unit = p.unit + row * p.width;
    for (Index copy = 0; copy < p.copies; ++copy) {
      const S* g = p.g + (copy * p.rows + row) * p.width;
      S* out = p.out + (copy * p.rows + row) * p.width;
      const auto weighted = [&](auto read, Index j) {
        return p.weight ? read(g + j) * read(p.weight + j) : read(g + j);
      };
      Vector<S> sums = {}, products = {};
      const auto add = [&](auto read, Index j) {
        const Vector<S> term = weighted(read, j);
        sums += term, products += term * read(unit + j);
      };
      for (Index j = 0; j < whole; j += kLanes<S>) add(full, j);
      if (rest) add(part, whole);
      const S mean = p.centred ? sum_lanes<S>(sums) / S(p.width) : S(0);
      const S along = sum_lanes<S>(products) / S(p.width), gain = p.rstd[row];
      const auto projected = [&](auto read, Index j) {
        return (weighted(read, j) - along * read(unit + j) - mean) * gain;
      };
      for (Index j = 0; j < whole; j += kLanes<S>) store(out + j, projected(full, j));
      if (rest) store_first(out + whole, projected(part, whole), rest);
    }
  }
}

}  // namespace
}  // namespace fastlin
