// Philox4x32-10 and the Box-Muller transform, as branch-free loops for the compiler to vectorise.
// fastlin/_kernels/reference/noise.py defines the stream.
#pragma once

#include "simd.h"

namespace fastlin {
namespace {

constexpr int kCounters = kNoiseBlock / 4;

// A power series cut after N terms.
template <class S, int N>
struct Series {
  S terms[N] = {};

  __attribute__((always_inline)) S operator()(S x) const {
    S sum = terms[N - 1];
    FASTLIN_UNROLL
    for (int i = N - 2; i >= 0; --i) sum = sum * x + terms[i];
    return sum;
  }
};

// atanh(s) / s in powers of s^2, to rounding error for |s| < 0.172.
template <class S>
constexpr auto atanh_series() {
  constexpr int N = sizeof(S) == 4 ? 5 : 10;
  Series<S, N> series;
  for (int i = 0; i < N; ++i) series.terms[i] = S(1.0 / (2 * i + 1));
  return series;
}

// cos(x), or sin(x) / x if `odd`, in powers of x^2, to rounding error for |x| < pi / 4.
template <class S>
constexpr auto circular_series(int odd) {
  constexpr int N = sizeof(S) == 4 ? 5 : 9;
  Series<S, N> series;
  double term = 1;
  for (int i = 0; i < N; ++i) {
    series.terms[i] = S(term);
    term /= -(2 * i + 1 + odd) * (2 * i + 2 + odd);
  }
  return series;
}

inline float square_root(float x) { return __builtin_sqrtf(x); }
inline double square_root(double x) { return __builtin_sqrt(x); }

// The word's uniform variate times 2^24: an odd integer, exact in a float.
inline int32_t numerator(uint32_t word) { return int32_t(word >> 8 | 1); }

// sqrt(-2 ln u), with u = m 2^e and m between sqrt(1/2) and sqrt(2).
template <class S>
__attribute__((always_inline)) inline S radius(uint32_t word) {
  constexpr int32_t kRootHalf = 0x3F3504F3;
  constexpr auto atanh = atanh_series<S>();
  const int32_t above = bit_cast<int32_t>(float(numerator(word))) - kRootHalf;
  const S m = bit_cast<float>((above & 0x7FFFFF) + kRootHalf);
  const S minus_e = S(24 - (above >> 23));
  const S s = (m - 1) / (m + 1);
  return square_root(minus_e * S(2 * 0.69314718055994530942) - 4 * s * atanh(s * s));
}

// Whole quarter turns come off the angle exactly, in integers, and are put back as a rotation.
template <class S>
__attribute__((always_inline)) inline void rotate(S length, uint32_t word, S* out) {
  constexpr auto cos = circular_series<S>(0), sinc = circular_series<S>(1);
  const int32_t turn = numerator(word), quarters = (turn + (1 << 21)) >> 22;
  const S x = S(turn - (quarters << 22)) * S(6.28318530717958647693 / (1 << 24));
  const S cosine = cos(x * x), sine = x * sinc(x * x);
  const S along = length * S((~quarters & 1) * (1 - (quarters & 2)));
  const S across = length * S((quarters & 1) * (1 - (quarters & 2)));
  out[0] = along * cosine - across * sine;
  out[1] = along * sine + across * cosine;
}

template <class W>
struct Halves {
  W high, low;
};

#ifdef __AVX2__
// Left to itself, a compiler takes three times as long over the products of so many lanes.
using Words = Vector<uint32_t>;
constexpr int kWordsAtOnce = 4;  // enough to hide a round's latency

inline Halves<Words> multiply(Words x, uint32_t by) {
#ifdef __AVX512F__
  const __m512i v = __m512i(x), factor = __m512i(Words{} + by);
  // The masked forms keep every lane. GCC 12 warns of the plain ones' undefined operand.
  const auto times = [&](__m512i of) { return __m512(_mm512_maskz_mul_epu32(0xFF, of, factor)); };
  const __m512 a = times(_mm512_maskz_unpacklo_epi32(0xFFFF, v, v));
  const __m512 b = times(_mm512_maskz_unpackhi_epi32(0xFFFF, v, v));
  return {Words(_mm512_maskz_shuffle_ps(0xFFFF, a, b, 0xDD)),
          Words(_mm512_maskz_shuffle_ps(0xFFFF, a, b, 0x88))};
#else
  const __m256i v = __m256i(x), factor = __m256i(Words{} + by);
  const __m256 a = __m256(_mm256_mul_epu32(_mm256_unpacklo_epi32(v, v), factor));
  const __m256 b = __m256(_mm256_mul_epu32(_mm256_unpackhi_epi32(v, v), factor));
  return {Words(_mm256_shuffle_ps(a, b, 0xDD)), Words(_mm256_shuffle_ps(a, b, 0x88))};
#endif
}
#else
using Words = uint32_t;
constexpr int kWordsAtOnce = 1;

inline Halves<Words> multiply(Words x, uint32_t by) {
  const uint64_t product = uint64_t(x) * by;
  return {uint32_t(product >> 32), uint32_t(product)};
}
#endif

// The four words of each counter of a block.
inline void philox(NoiseKey key, uint64_t block, uint32_t (&words)[4][kCounters]) {
  constexpr int kWidth = sizeof(Words) / sizeof(uint32_t);
  const uint64_t first = block * kCounters;  // aligned, so the high word is the same throughout
  for (int i = 0; i < kCounters; ++i) words[0][i] = uint32_t(first) + i;
  for (int at = 0; at < kCounters; at += kWordsAtOnce * kWidth) {
    Words c[kWordsAtOnce][4];
    FASTLIN_UNROLL for (int i = 0; i < kWordsAtOnce; ++i) {
      __builtin_memcpy(&c[i][0], words[0] + at + i * kWidth, sizeof(Words));
      c[i][1] = Words{} + uint32_t(first >> 32);
      c[i][2] = Words{} + key.sample, c[i][3] = Words{} + key.stream;
    }
    uint32_t k0 = uint32_t(key.seed), k1 = key.seed >> 32;
    FASTLIN_UNROLL for (int round = 0; round < 10; ++round) {
      FASTLIN_UNROLL for (int i = 0; i < kWordsAtOnce; ++i) {
        const auto p0 = multiply(c[i][0], 0xD2511F53u), p1 = multiply(c[i][2], 0xCD9E8D57u);
        c[i][0] = p1.high ^ c[i][1] ^ k0, c[i][1] = p1.low;
        c[i][2] = p0.high ^ c[i][3] ^ k1, c[i][3] = p0.low;
      }
      k0 += 0x9E3779B9u;
      k1 += 0xBB67AE85u;
    }
    FASTLIN_UNROLL for (int i = 0; i < kWordsAtOnce; ++i) {
      FASTLIN_UNROLL for (int w = 0; w < 4; ++w) {
        __builtin_memcpy(words[w] + at + i * kWidth, &c[i][w], sizeof(Words));
      }
    }
  }
}

template <class S>
void normal_block(NoiseKey key, uint64_t block, S deviation, S* out) {
  alignas(64) uint32_t words[4][kCounters];
  philox(key, block, words);
  alignas(64) S lengths[2][kCounters];  // found apart, so that their long latencies overlap
  for (int i = 0; i < kCounters; ++i) {
    lengths[0][i] = deviation * radius<S>(words[0][i]);
    lengths[1][i] = deviation * radius<S>(words[2][i]);
  }
  for (int i = 0; i < kCounters; ++i) {
    rotate(lengths[0][i], words[1][i], out + 4 * i);
    rotate(lengths[1][i], words[3][i], out + 4 * i + 2);
  }
}

}  // namespace
}  // namespace fastlin
