// Vectors of the widest kind that this object's flags allow.
//
// The linker keeps one copy of each inline function, and might keep one with instructions that the
// processor lacks. So all code in this folder has internal linkage and includes no C++ library.
#pragma once

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "../variant.h"

// Loops over a block of registers must vanish for the block to stay out of memory.
#define FASTLIN_UNROLL _Pragma("GCC unroll 16")

namespace fastlin {
namespace {

#if defined(__AVX512F__)
constexpr char kName[] = "AVX-512";
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr char kName[] = "AVX2";
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr char kName[] = "NEON";
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr char kName[] = "baseline";
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

template <class S, int Bytes>
struct VectorOf {
  typedef S type __attribute__((vector_size(Bytes)));
};

template <class S, int Bytes = kVectorBytes>
using Vector = typename VectorOf<S, Bytes>::type;

template <class S>
constexpr int kLanes = kVectorBytes / sizeof(S);

template <class S>
inline Vector<S> load(const S* from) {
  Vector<S> v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

template <class S>
inline void store(S* to, Vector<S> v) {
  __builtin_memcpy(to, &v, sizeof v);
}

// The first `count` lanes, fewer than all. The others are zero, and their memory is not touched.
template <class S>
inline Vector<S> load_first(const S* from, Index count) {
#ifdef __AVX512F__
  return Vector<S>(_mm512_maskz_loadu_epi32((1u << count * sizeof(S) / 4) - 1, from));
#elif defined(__AVX2__)
  const auto wanted = Vector<int32_t>{0, 1, 2, 3, 4, 5, 6, 7} < int32_t(count * sizeof(S) / 4);
  return Vector<S>(_mm256_maskload_ps(reinterpret_cast<const float*>(from), __m256i(wanted)));
#else
  Vector<S> v = {};
  FASTLIN_UNROLL for (int i = 0; i < kLanes<S>; ++i) v[i] = i < count ? from[i] : S(0);
  return v;
#endif
}

template <class S>
inline void store_first(S* to, Vector<S> v, Index count) {
#ifdef __AVX512F__
  _mm512_mask_storeu_epi32(to, (1u << count * sizeof(S) / 4) - 1, __m512i(v));
#else
  for (Index i = 0; i < count; ++i) to[i] = v[i];
#endif
}

template <class To, class From>
inline To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

template <class S, int Bytes = kVectorBytes>
inline S sum_lanes(Vector<S, Bytes> v) {
  if constexpr (Bytes == 2 * sizeof(S)) {
    return v[0] + v[1];
  } else {
    Vector<S, Bytes / 2> halves[2];
    __builtin_memcpy(halves, &v, Bytes);
    return sum_lanes<S, Bytes / 2>(halves[0] + halves[1]);
  }
}

// Whether `count` entries, which are `step` apart, are all zero. NaN is not.
template <class S>
inline bool is_zero(const S* from, Index count, Index step) {
  constexpr int kAtOnce = 64;
  Index j = 0;
  for (; step == 1 && j + kAtOnce <= count; j += kAtOnce) {
    Vector<int64_t> found = {};
    FASTLIN_UNROLL for (int i = 0; i < kAtOnce; i += kLanes<S>) {
      found |= bit_cast<Vector<int64_t>>(load(from + j + i) != 0);
    }
    int64_t any = 0;
    FASTLIN_UNROLL for (int i = 0; i < kLanes<int64_t>; ++i) any |= found[i];
    if (any) return false;
  }
  while (j < count && from[j * step] == 0) ++j;
  return j == count;
}

#ifdef __clang__
#define FASTLIN_SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define FASTLIN_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, decltype(a < b){__VA_ARGS__})
#endif

// Writes the transpose of a 4 x 4 block, whose rows are `from_step` apart, to rows `to_step` apart.
template <class S>
inline void transpose_4x4(const S* from, Index from_step, S* to, Index to_step) {
  Vector<S, 4 * sizeof(S)> v[4], w[4];
  FASTLIN_UNROLL
  for (int i = 0; i < 4; ++i) __builtin_memcpy(&v[i], from + i * from_step, sizeof v[i]);
  FASTLIN_UNROLL for (int i = 0; i < 4; i += 2) {
    w[i] = FASTLIN_SHUFFLE(v[i], v[i + 1], 0, 4, 1, 5);
    w[i + 1] = FASTLIN_SHUFFLE(v[i], v[i + 1], 2, 6, 3, 7);
  }
  FASTLIN_UNROLL for (int i = 0; i < 2; ++i) {
    v[2 * i] = FASTLIN_SHUFFLE(w[i], w[i + 2], 0, 1, 4, 5);
    v[2 * i + 1] = FASTLIN_SHUFFLE(w[i], w[i + 2], 2, 3, 6, 7);
  }
  FASTLIN_UNROLL for (int i = 0; i < 4; ++i) __builtin_memcpy(to + i * to_step, &v[i], sizeof v[i]);
}

// The lanes of `a` and `b` in turn, from lane First of each.
template <class S, int First, int... Lanes>
__attribute__((always_inline)) inline Vector<S> interleave(Vector<S> a, Vector<S> b) {
  if constexpr (sizeof...(Lanes) < kLanes<S>) {
    return interleave<S, First + 1, Lanes..., First, kLanes<S> + First>(a, b);
  } else {
    return FASTLIN_SHUFFLE(a, b, Lanes...);
  }
}

// As transpose_4x4, for a block whose rows are whole vectors.
template <class S>
inline void transpose_square(const S* from, Index from_step, S* to, Index to_step) {
  constexpr int kHalf = kLanes<S> / 2;
  Vector<S> v[kLanes<S>], w[kLanes<S>];
  FASTLIN_UNROLL for (int i = 0; i < kLanes<S>; ++i) v[i] = load(from + i * from_step);
  FASTLIN_UNROLL for (int done = 1; done < kLanes<S>; done *= 2) {
    FASTLIN_UNROLL for (int i = 0; i < kHalf; ++i) {
      w[2 * i] = interleave<S, 0>(v[i], v[kHalf + i]);
      w[2 * i + 1] = interleave<S, kHalf>(v[i], v[kHalf + i]);
    }
    FASTLIN_UNROLL for (int i = 0; i < kLanes<S>; ++i) v[i] = w[i];
  }
  FASTLIN_UNROLL for (int i = 0; i < kLanes<S>; ++i) store(to + i * to_step, v[i]);
}

inline Index block_count(Index items, Index most) { return (items + most - 1) / most; }

template <int N>
struct Count {
  static constexpr int value = N;
};

// Covers [start, stop) with calls of body(at, Count<n>), in blocks of n = Most and one smaller.
template <int Most, class Body>
inline void in_blocks(Index start, Index stop, Body body) {
  for (; start + Most <= stop; start += Most) body(start, Count<Most>{});
  if constexpr (Most > 1) in_blocks<Most - 1>(start, stop, body);
}

}  // namespace
}  // namespace fastlin
