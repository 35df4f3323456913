// Runs the CPU kernels where Python cannot: under an emulator or a sanitizer.
//
// Prints a JSON line for each variant and type, with the largest error of the kernels against plain
// loops, and a stretch of noise for the caller to compare with the reference.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <random>

#include "cpu/kernels.h"

using namespace fastlin;

namespace {

std::mt19937 generator;

template <class T>
T narrow(double value) {
  return T(value);
}

template <>
BFloat16 narrow(double value) {
  const float single = float(value);
  uint32_t bits;
  std::memcpy(&bits, &single, sizeof bits);
  return BFloat16(bits >> 16);
}

double wide(double value) { return value; }

double wide(BFloat16 value) {
  const uint32_t bits = uint32_t(value) << 16;
  float single;
  std::memcpy(&single, &bits, sizeof single);
  return single;
}

template <class T>
std::vector<T> draw(Index count) {
  std::normal_distribution<double> normal;
  std::vector<T> values(count);
  for (T& value : values) value = narrow<T>(normal(generator));
  return values;
}

// The largest difference over the largest expected value, and 1 if there is a NaN.
template <class S>
double error(const std::vector<S>& got, const std::vector<double>& expected) {
  double gap = 0, size = 0;
  for (size_t i = 0; i < got.size(); ++i) {
    if (std::isnan(got[i])) return 1;
    gap = std::max(gap, std::abs(got[i] - expected[i]));
    size = std::max(size, std::abs(expected[i]));
  }
  return gap / size;
}

template <class S, class R>
double sweep_error(Machine machine, Index T, Index M, const Segments& segments) {
  std::vector<Index> columns;
  for (auto [start, stop] : segments) {
    for (Index column = start; column < stop; ++column) columns.push_back(column);
  }
  const Index P = segments.back().second, K = columns.size();
  auto D = draw<S>(T * P), W = draw<S>(T * P);
  const auto A = draw<S>(T * M), B = draw<S>(T * M);
  const auto J = draw<R>(M * K);
  const auto operands = [&](bool velocity, bool rows) {
    return Operands<S, R>{{D.data(), P}, {velocity ? W.data() : nullptr, P},
                          {rows ? J.data() : nullptr, K}, T, rows ? M : 0, segments};
  };
  double worst = 0;

  for (bool block : {false, true}) {
    const Index lefts = block ? 2 * T + M : T;
    std::vector<S> got(lefts * M);
    std::vector<double> expected(lefts * M);
    sweep_products(machine, operands(block, true), got.data());
    for (Index l = 0; l < lefts; ++l) {
      for (Index k = 0; k < K; ++k) {
        const double left = l < T       ? D[l * P + columns[k]]
                            : l < 2 * T ? W[(l - T) * P + columns[k]]
                                        : wide(J[(l - 2 * T) * K + k]);
        for (Index m = 0; m < M; ++m) expected[l * M + m] += left * wide(J[m * K + k]);
      }
    }
    worst = std::max(worst, error(got, expected));
  }

  using Kind = UpdateKind;
  const S a = S(-0.3), b = S(0.8);
  for (Kind kind : {Kind::kAccumulate, Kind::kStep, Kind::kBlockUpdate, Kind::kAdvance}) {
    std::vector<double> d(D.begin(), D.end()), w(W.begin(), W.end());
    for (Index t = 0; t < T; ++t) {
      for (Index k = 0; k < K; ++k) {
        double one = 0, two = 0, &x = d[t * P + columns[k]], &v = w[t * P + columns[k]];
        for (Index m = 0; m < M; ++m) {
          one += A[t * M + m] * wide(J[m * K + k]);
          two += B[t * M + m] * wide(J[m * K + k]);
        }
        if (kind == Kind::kAccumulate) x += one;
        if (kind == Kind::kStep) x += a * (v + one), v = b * (v + one);
        if (kind == Kind::kBlockUpdate) x += a * v + one, v = b * v + two;
        if (kind == Kind::kAdvance) x += a * v, v *= b;
      }
    }
    sweep_update(machine, operands(kind != Kind::kAccumulate, kind != Kind::kAdvance), kind,
                 Update<S>{A.data(), B.data(), a, b});
    worst = std::max({worst, error(D, d), error(W, w)});
  }
  return worst;
}

// A layer's rows, then both products with its factors, and its entrywise sums.
template <class S>
double layer_error(Machine machine, Index T, Index C, Index N, Index L, Index A, Index B) {
  const auto left = draw<S>(C * N * L * A), right = draw<S>(N * L * B), U = draw<S>(T * N * C);
  auto D = draw<S>(T * A * B);
  std::vector<double> J(N * C * A * B), DJ(T * N * C), moved(D.begin(), D.end()), sums(N * C * A);
  for (Index m = 0; m < N * C; ++m) {
    for (Index j = 0; j < A * B; ++j) {
      for (Index n = m / C, s = 0; s < L; ++s) {
        const double g = left[((m % C * N + n) * L + s) * A + j / B];
        J[m * A * B + j] += g * right[(n * L + s) * B + j % B];
        if (j % B == 0) sums[m * A + j / B] += g;
      }
      for (Index t = 0; t < T; ++t) {
        DJ[t * N * C + m] += D[t * A * B + j] * J[m * A * B + j];
        moved[t * A * B + j] += U[t * N * C + m] * J[m * A * B + j];
      }
    }
  }
  std::vector<S> rows(J.size()), products(DJ.size()), summed(sums.size());
  const Factor<S> g = {left.data(), L * A, N * L * A, A, 1}, a = {right.data(), L * B, 0, B, 1};
  outer_sums<S>(machine, {rows.data(), C * A * B, A * B, B, g, a, N, C, A, B, L, false, {}});
  entry_sums<S>(machine, {summed.data(), C * A, A, 1, g, {}, N, C, 1, A, L, false, {}});
  factored_products<S>(machine,
                       {D.data(), A * B, B, left.data(), right.data(), T, C, N, L, A, B, N * L * A},
                       products.data());
  outer_sums<S>(machine,
                {D.data(), 0, A * B, B, g, a, 1, T, A, B, N * L, true, {U.data(), N * C, C, L}});
  return std::max({error(rows, J), error(summed, sums), error(products, DJ), error(D, moved)});
}

// The kernel between M and N rows of one layer, and of explicit columns that repeat its first factor.
template <class S>
double cross_error(Machine machine, Index M, Index N, Index A, Index B) {
  const auto mine = draw<S>(M * (A + B)), theirs = draw<S>(N * (A + B));
  std::vector<double> expected(M * N);
  for (Index at = 0; at < M * N; ++at) {
    double sums[2] = {0, 1};
    for (Index k = 0; k < A + B; ++k) {
      sums[k >= A] += double(mine[at / N * (A + B) + k]) * theirs[at % N * (A + B) + k];
    }
    expected[at] = sums[0] * sums[1];
  }
  const Paired<S> g = {{mine.data(), A + B}, {theirs.data(), A + B}, A};
  const Paired<S> pairs[] = {g, {{mine.data() + A, A + B}, {theirs.data() + A, A + B}, B}, g, {}};
  std::vector<S> out(M * N);
  factored_cross<S>(machine, {{out.data(), N}, pairs, 4, M, N});
  return error(out, expected);
}

// Steps on one layer, with Q columns of rows before it.
template <class S>
double steps_error(Machine machine, Index K, Index T, Index C, Index N, Index A, Index B, Index Q) {
  const Index P = Q + A * B, M = N * C;
  const auto left = draw<S>(C * K * N * A), right = draw<S>(K * N * B);
  const auto rows = draw<S>(K * M * Q), target = draw<S>(K * M);
  const S lr = S(1) / P, momentum = 0.75;
  auto D = draw<S>(T * P), W = draw<S>(T * P);
  std::vector<double> d(D.begin(), D.end()), w(W.begin(), W.end()), squares(K);
  const auto J = [&](Index m, Index j) -> double {
    if (j < Q) return rows[m * Q + j];
    return double(left[(m % C * K * N + m / C) * A + (j - Q) / B]) * right[m / C * B + (j - Q) % B];
  };
  for (Index k = 0; k < K; ++k) {
    for (Index t = 0; t < T; ++t) {
      for (Index m = k * M; m < (k + 1) * M; ++m) {
        double residual = -target[m];
        for (Index j = 0; j < P; ++j) residual += d[t * P + j] * J(m, j);
        for (Index j = 0; j < P; ++j) w[t * P + j] += residual / M * J(m, j);
        squares[k] += residual * residual;
      }
      for (Index j = t * P; j < (t + 1) * P; ++j) d[j] -= lr * w[j], w[j] *= momentum;
    }
  }
  const Segments segments = {{0, Q}}, rest = {{Q, P}};
  std::vector<S> out(K);
  factored_steps<S>(
      machine, {{D.data(), P}, {W.data(), P}, {rows.data(), Q}, T, M, segments},
      {{{Q, left.data(), right.data(), 1, A, B}}, rest, target.data(), K, N, C, lr, momentum},
      out.data());
  return std::max({error(out, squares), error(D, d), error(W, w)});
}

template <class S>
double taps_error(Machine machine, Index N, Index C, Index L, Index Q, Index W, Index K) {
  const auto x = draw<S>(N * C * L), filters = draw<S>(W * C * K);
  std::vector<Index> taps(Q * W);
  for (Index& tap : taps) tap = Index(generator() % (L + 1)) - 1;
  std::vector<double> read(N * Q * C * W), convolved(N * K * Q);
  for (Index i = 0; i < N * Q * C * W; ++i) {
    const Index n = i / W / C / Q, q = i / W / C % Q, c = i / W % C, tap = taps[q * W + i % W];
    read[i] = tap < 0 ? 0 : x[(n * C + c) * L + tap];
    for (Index k = 0; k < K; ++k) {
      convolved[(n * K + k) * Q + q] += read[i] * filters[(i % W * C + c) * K + k];
    }
  }
  std::vector<S> patches(read.size()), out(convolved.size());
  apply_taps<S>(machine,
                {patches.data(), x.data(), C * L, L, 1, taps.data(), nullptr, N, C, L, Q, W, 0});
  apply_taps<S>(machine,
                {out.data(), x.data(), C * L, L, 1, taps.data(), filters.data(), N, C, L, Q, W, K});
  return std::max(error(patches, read), error(out, convolved));
}

template <class S>
double pool_error(Machine machine, Index T, Index K, Index Q, Index L) {
  const auto g = draw<S>(T * K * Q);
  std::vector<Index> winners(K * Q);
  for (Index& winner : winners) winner = Index(generator() % L);
  std::vector<double> expected(T * K * L);
  for (Index i = 0; i < T * K * Q; ++i) expected[i / Q * L + winners[i % (K * Q)]] += g[i];
  auto out = draw<S>(T * K * L);
  max_pool_vjp<S>(machine, g.data(), winners.data(), out.data(), T, K, Q, L);
  return error(out, expected);
}

// One head, under a causal mask and an added one. `out` and the log-sum-exp are arbitrary.
template <class S>
double attention_error(Machine machine, Index T, Index L, Index K, Index E, Index F) {
  auto g = draw<S>(T * L * F);
  const auto q = draw<S>(L * E), k = draw<S>(K * E), v = draw<S>(K * F);
  const auto out = draw<S>(L * F), logsumexp = draw<S>(L), mask = draw<S>(L * K);
  const S scale = S(0.125);
  std::vector<double> dq(T * L * E), dk(T * K * E), dv(T * K * F);
  for (Index row = 0; row < T * L; ++row) {
    for (Index t = row / L, i = row % L, j = 0; j <= i && j < K; ++j) {
      double score = double(mask[i * K + j]) - logsumexp[i], moved = 0;
      for (Index e = 0; e < E; ++e) score += double(scale) * q[i * E + e] * k[j * E + e];
      for (Index f = 0; f < F; ++f) {
        moved += g[row * F + f] * (double(v[j * F + f]) - out[i * F + f]);
        dv[(t * K + j) * F + f] += std::exp(score) * g[row * F + f];
      }
      for (Index e = 0; e < E; ++e) {
        dq[row * E + e] += scale * std::exp(score) * moved * k[j * E + e];
        dk[(t * K + j) * E + e] += scale * std::exp(score) * moved * q[i * E + e];
      }
    }
  }
  std::vector<S> a(dq.size()), b(dk.size()), c(dv.size());
  const auto read = [](const std::vector<S>& of, Index width) {
    return Heads<const S>{of.data(), 0, 0, 0, width};
  };
  const Attention<S> p = {read(q, E), read(k, E), read(v, F), read(out, F), read(logsumexp, 1),
                          read(mask, K), {g.data(), L * F, 0, 0, F}, {a.data(), L * E, 0, 0, E},
                          {b.data(), K * E, 0, 0, E}, {c.data(), K * F, 0, 0, F}, T, 1, 1, L, K, E,
                          F, true, scale};
  attention_vjp<S>(machine, p);

  // The cotangents then go forward, as tangents.
  std::vector<double> pushed(g.size());
  for (Index row = 0; row < T * L; ++row) {
    const Index t = row / L, i = row % L, seen = std::min(i + 1, K);
    std::vector<double> weights(seen), moved(seen);
    double total = 0, mean = 0;
    for (Index j = 0; j < seen; ++j) {
      double score = mask[i * K + j];
      for (Index e = 0; e < E; ++e) {
        score += double(scale) * q[i * E + e] * k[j * E + e];
        moved[j] += double(scale) * a[row * E + e] * k[j * E + e];
        moved[j] += double(scale) * q[i * E + e] * b[(t * K + j) * E + e];
      }
      total += weights[j] = std::exp(score);
      mean += weights[j] * moved[j];
    }
    for (Index at = 0; at < seen * F; ++at) {
      const double value = (moved[at / F] - mean / total) * v[at] + c[t * K * F + at];
      pushed[row * F + at % F] += weights[at / F] / total * value;
    }
  }
  attention_jvp<S>(machine, p);
  return std::max({error(a, dq), error(b, dk), error(c, dv), error(g, pushed)});
}

// One image through 3 x 3 filters, and the sketch of their gradient. Winograd's transforms lose
// about three bits, which are allowed for.
double winograd_error(Machine machine, Index H, Index W, Index C, Index K, Index length) {
  const auto x = draw<float>(H * W * C), filters = draw<float>(9 * C * K);
  const auto g = draw<float>(H * W * K), row_signs = draw<float>(K), signs = draw<float>(9 * C);
  std::vector<Index> shifts(K);
  for (Index k = 0; k < K; ++k) shifts[k] = k * 40 % 41;
  std::vector<double> convolved(g.size()), hashed(40 + length);
  for (Index at = 0; at < H * W * 9; ++at) {
    const Index pixel = at / 9, tap = at % 9;
    const Index row = pixel / W + tap / 3 - 1, column = pixel % W + tap % 3 - 1;
    for (Index i = 0; i < C * K && row >= 0 && row < H && column >= 0 && column < W; ++i) {
      const Index k = i % K, j = i / K * 9 + tap;
      const double read = x[(row * W + column) * C + i / K];
      convolved[pixel * K + k] += read * filters[9 * i + tap];
      hashed[shifts[k] + j % length] += read * g[pixel * K + k] * row_signs[k] * signs[j];
    }
  }
  std::vector<float> out(convolved.size()), sketch(hashed.size());
  convolve_3x3(machine,
               {out.data(), x.data(), filters.data(), 9 * K, 9, H, W, C, K, false, nullptr, 0, 0}, 1);
  const bool fit = sketch_filters(machine, {sketch.data(), 0, 0, 1, 1, 40 + length},
                                  {g.data(), x.data(), 1, H, W, C, K, row_signs.data(),
                                   signs.data(), shifts.data(), length});
  return fit ? std::max(error(out, convolved), error(sketch, hashed)) / 8 : 1;
}

// The product of one example's sides, of which the left has C outputs, then the left as rows. The
// left has unit stride along its positions if `transposed`.
template <class S, class R>
double sketch_error(Machine machine, Index C, Index L, Index A, Index B, Index height, Index length,
                    bool transposed) {
  const Index W = 40 + std::max(height, length), down = transposed ? 1 : A;
  const Index across = transposed ? L : 1;
  auto left = draw<R>(C * L * A);
  const auto right = draw<R>(L * B), a = draw<R>(A), b = draw<R>(B), row_signs = draw<R>(L);
  for (Index i = 0; i < C * A; ++i) left[i / A * L * A + L / 2 * down + i % A * across] = R{};
  std::vector<Index> shifts(std::max(height, L));
  for (Index& shift : shifts) shift = Index(generator() % 41);
  shifts[0] = 40;
  auto out = draw<S>(C * W);
  std::vector<double> expected(out.begin(), out.end());
  for (Index row = 0; row < C * L; ++row) {
    for (Index c = row / L, s = row % L, i = 0; i < A; ++i) {
      const double x = wide(a[i]) * wide(left[c * L * A + s * down + i * across]);
      expected[c * W + shifts[s] + i % height] += wide(row_signs[s]) * x;
      for (Index j = 0; j < B; ++j) {
        const double y = wide(b[j]) * wide(right[s * B + j]);
        expected[c * W + shifts[i % height] + j % length] += x * y;
      }
    }
  }
  const Sketch<S> sketch = {out.data(), 0, W, 1, C, W};
  const Side<R> g = {{left.data(), 0, L * A, down, across}, a.data(), A, height};
  const Side<R> x = {{right.data(), 0, 0, B, 1}, b.data(), B, length};
  const bool fit =
      sketch_products<S, R>(machine, sketch, {g, x, shifts.data(), L}) &&
      sketch_rows<S, R>(machine, sketch, {g, {row_signs.data(), 0, 1}, {shifts.data(), 0, 1}, L});
  return fit ? error(out, expected) : 1;
}

template <class S>
double channels_error(Machine machine, Index images, Index channels, Index positions) {
  const auto x = draw<S>(images * channels * positions);
  std::vector<double> expected(x.size());
  for (Index i = 0; i < Index(x.size()); ++i) {
    const Index plane = i / positions, place = plane / channels * positions + i % positions;
    expected[place * channels + plane % channels] = x[i];
  }
  std::vector<S> out(x.size());
  channels_last(machine, x.data(), images, channels, positions, out.data());
  return error(out, expected);
}

// Of three layers, the second is faint and the third is zero in the first row.
template <class S>
double units_error(Machine machine, Index rows, Index size, Index width) {
  auto blocks = draw<S>(3 * rows * width);
  for (Index j = 0; j < rows * width; ++j) blocks[rows * width + j] /= 64;
  std::fill_n(blocks.begin() + 2 * rows * width, width, S(0));
  std::vector<double> expected(rows * size);
  for (Index row = 0; row < rows; ++row) {
    std::vector<double> rings(3 * size), lengths(3);
    for (Index i = 0; i < 3 * width; ++i) {
      const Index layer = i / width, j = i % width;
      rings[layer * size + j % size] += blocks[(layer * rows + row) * width + j];
    }
    for (Index i = 0; i < 3 * size; ++i) lengths[i / size] += rings[i] * rings[i];
    for (double& length : lengths) length = std::sqrt(length);
    const double least = 0.1 * std::max({lengths[0], lengths[1], lengths[2]});
    for (Index i = 0; i < 3 * size; ++i) {
      expected[row * size + i % size] += rings[i] / std::max(lengths[i / size], least);
    }
  }
  auto out = draw<S>(rows * size);
  sketch_units<S>(machine, {blocks.data(), 3, rows, width, size, 0.1}, out.data());
  return error(out, expected);
}

template <class S, class R>
void report(Machine machine, const char* dtype) {
  double worst = sweep_error<S, R>(machine, 10, 8, {{5, 2053}, {2060, 2070}, {2100, 5003}});
  worst = std::max(worst, sweep_error<S, R>(machine, 33, 17, {{0, 131}}));
  for (Index n = 1; n <= 5; ++n) {
    worst = std::max(worst, sweep_error<S, R>(machine, n, 6 - n, {{1, 64}, {70, 135}}));
  }
  worst = std::max({worst, layer_error<S>(machine, 3, 2, 3, 91, 53, 21),
                    layer_error<S>(machine, 2, 1, 5, 1, 7, 531),
                    cross_error<S>(machine, 101, 77, 19, 37), cross_error<S>(machine, 7, 1, 1, 3),
                    layer_error<S>(machine, 1, 1, 1, 389, 197, 5),
                    steps_error<S>(machine, 3, 2, 2, 5, 13, 21, 70),
                    taps_error<S>(machine, 37, 3, 11, 13, 4, 7),
                    pool_error<S>(machine, 3, 5, 11, 37),
                    channels_error<S>(machine, 3, 43, 517), channels_error<S>(machine, 2, 16, 1),
                    units_error<S>(machine, 5, 4099, 4500), units_error<S>(machine, 1, 3, 6),
                    attention_error<S>(machine, 2, 83, 71, 19, 37)});
  if (std::is_same_v<R, float>) {
    worst = std::max({worst, winograd_error(machine, 37, 53, 16, 16, 100),
                      winograd_error(machine, 5, 3, 80, 96, 720)});
  }
  for (bool transposed : {false, true}) {
    worst = std::max({worst, sketch_error<S, R>(machine, 3, 291, 77, 45, 19, 21, transposed),
                      sketch_error<S, R>(machine, 1, 5, 131, 301, 131, 275, transposed),
                      sketch_error<S, R>(machine, 2, 1, 13, 139, 13, 139, transposed),
                      sketch_error<S, R>(machine, 2, 2, 13, 139, 5, 139, transposed)});
  }
  std::printf(R"({"variant": "%s", "threaded": %d, "dtype": "%s", "error": %g, "noise": [)",
              machine.variant->name, threaded(), dtype, worst);

  std::vector<S> noise(2 * 700);
  fill_normal<S>(machine, {noise.data(), 700}, 2, 700, {(1ull << 63) + 5, 3, 1}, (1ull << 34) - 301,
                 S(0.5));
  for (size_t i = 0; i < noise.size(); ++i) std::printf("%s%.17g", i ? "," : "", double(noise[i]));
  std::printf("]}\n");
}

}  // namespace

int main() {
  for (const Variant* variant : supported_variants()) {
    report<float, float>({variant, 2}, "float32");
    report<double, double>({variant, 2}, "float64");
    report<float, BFloat16>({variant, 2}, "bfloat16");
  }
}
