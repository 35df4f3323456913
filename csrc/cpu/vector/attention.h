// Tangents and cotangents of attention, a block of queries at a time. Its weights are found once for
// several of them, and stay in the cache.
#pragma once

#include "entrywise.h"
#include "outer.h"

namespace fastlin {
namespace {

// A matrix that `pack_panels` has laid out.
template <class S>
struct Panels {
  S* data;
  Index depth;

  template <class T>
  void fill(Matrix<T> from, Index rows, Index columns) {
    pack_panels(from.data, from.stride, 1, depth = rows, columns, data);
  }

  template <class T>
  void fill_transposed(Matrix<T> from, Index rows, Index columns) {
    pack_panels(from.data, 1, from.stride, depth = columns, rows, data);
  }

  // Sets `out`, or adds to it, `count` rows times the first `used` rows here. `columns` must be all
  // of them, or whole panels.
  void multiply(const S* rows, Index down, Index across, Index count, Index used, Index columns,
                Matrix<S> out, bool add) const {
    outer_panels(in_place(rows, down, across), count, data, depth, used, out, columns, add);
  }
};

template <class T>
inline Matrix<T> rows_of(const Heads<T>& of, Index copy, Index example, Index head, Index first) {
  return {of.data + copy * of.copy + example * of.example + head * of.head + first * of.position,
          of.position};
}

// Turns one query's first `seen` scores into weights, and zeroes the rest of its `width`. Returns
// the number of keys, from the first, outside which every weight is zero.
template <class S>
Index weigh(S* row, const S* mask, S scale, S logsumexp, Index seen, Index width) {
  for (Index j = 0; j < seen; j += kLanes<S>) {
    Vector<S> scores = load(row + j) * scale;
    if (mask) scores += j + kLanes<S> <= seen ? load(mask + j) : load_first(mask + j, seen - j);
    store(row + j, exponential(scores - logsumexp));
  }
  for (Index j = seen; j < width; ++j) row[j] = 0;
  while (seen > 0 && row[seen - 1] == 0) --seen;
  return seen;
}

// As `weigh`, for a softmax whose normaliser is not known. A query that sees no key has no weights.
template <class S>
Index softmax(S* row, const S* mask, S scale, Index seen, Index width) {
  constexpr S kNever = -__builtin_inf();
  const Index whole = seen / kLanes<S> * kLanes<S>;
  Vector<S> tops = Vector<S>{} + kNever, sums = {};
  for (Index j = 0; j < whole; j += kLanes<S>) {
    const Vector<S> scores = mask ? load(row + j) * scale + load(mask + j) : load(row + j) * scale;
    tops = scores > tops ? scores : tops;
    store(row + j, scores);
  }
  S top = kNever;
  for (int i = 0; i < kLanes<S>; ++i) top = tops[i] > top ? tops[i] : top;
  for (Index j = whole; j < seen; ++j) {
    row[j] = row[j] * scale + (mask ? mask[j] : 0);
    top = row[j] > top ? row[j] : top;
  }
  seen = weigh<S>(row, nullptr, 1, top == kNever ? 0 : top, seen, width);
  for (Index j = 0; j < seen; j += kLanes<S>) sums += load(row + j);
  const S inverse = 1 / sum_lanes<S>(sums);
  for (Index j = 0; j < seen; j += kLanes<S>) store(row + j, load(row + j) * inverse);
  return seen;
}

// In both directions, an item is one head of one example.
template <class S>
void attention_jvp(const Attention<S>& p, Index together, Index start, Index stop, S* scratch) {
  const Index padded = whole_groups(p.keys), stride = padded + kLineBytes / sizeof(S);
  const Index width = whole_groups(p.width), each = padded * (width + whole_groups(p.value_width));
  S *weights = scratch + (1 + together) * each, *moved = weights + kGroup * stride;
  for (Index j = 0; j < 2 * kGroup * stride; ++j) weights[j] = 0;  // lanes past the keys are read
  // Place 0 has the primal's panels, and the others the tangents'.
  const auto keys = [&](Index place) { return Panels<S>{scratch + place * each, p.width}; };
  const auto values = [&](Index place) {
    return Panels<S>{scratch + place * each + padded * width, p.keys};
  };

  for (Index item = start; item < stop; ++item) {
    const Index n = item / p.heads, h = item % p.heads;
    keys(0).fill_transposed(rows_of(p.k, 0, n, h, 0), p.keys, p.width);
    values(0).fill(rows_of(p.v, 0, n, h, 0), p.keys, p.value_width);
    for (Index copy = 0; copy < p.copies; copy += together) {
      const Index last = smaller(copy + together, p.copies);
      for (Index t = copy, place = 1; t < last; ++t, ++place) {
        if (p.dk.data) keys(place).fill_transposed(rows_of(p.dk, t, n, h, 0), p.keys, p.width);
        if (p.dv.data) values(place).fill(rows_of(p.dv, t, n, h, 0), p.keys, p.value_width);
      }
      for (Index first = 0; first < p.queries; first += kGroup) {
        const Index count = smaller(kGroup, p.queries - first);
        const Index most = p.causal ? smaller(first + kGroup, p.keys) : p.keys;
        const Matrix<const S> q = rows_of(p.q, 0, n, h, first);
        keys(0).multiply(q.data, q.stride, 1, count, p.width, most, {weights, stride}, false);
        Index seen = 0;
        for (Index i = 0, at = first; i < count; ++i, ++at) {
          const S* mask = p.mask.data ? rows_of(p.mask, 0, n, h, at).data : nullptr;
          const Index own = softmax(weights + i * stride, mask, p.scale,
                                    p.causal ? smaller(at + 1, most) : most, whole_groups(most));
          seen = own > seen ? own : seen;
        }
        const Index columns = smaller(whole_groups(seen), most);
        for (Index t = copy, place = 1; t < last; ++t, ++place) {
          const Matrix<S> out = rows_of(p.g, t, n, h, first), by_scores = {moved, stride};
          if (p.dv.data) {
            values(place).multiply(weights, stride, 1, count, seen, p.value_width, out, false);
          }
          if (p.dq.data) {
            const Matrix<S> dq = rows_of(p.dq, t, n, h, first);
            keys(0).multiply(dq.data, dq.stride, 1, count, p.width, columns, by_scores, false);
          }
          if (p.dk.data) {
            keys(place).multiply(q.data, q.stride, 1, count, p.width, columns, by_scores, p.dq.data);
          }
          if (!p.dq.data && !p.dk.data) continue;
          for (Index row = 0; row < count * stride; row += stride) {
            Vector<S> sums = {};
            for (Index j = row; j < row + seen; j += kLanes<S>) {
              sums += load(moved + j) * load(weights + j);
            }
            const S mean = sum_lanes<S>(sums);
            for (Index j = row; j < row + seen; j += kLanes<S>) {
              store(moved + j, (load(moved + j) - mean) * load(weights + j) * p.scale);
            }
          }
          values(0).multiply(moved, stride, 1, count, seen, p.value_width, out, p.dv.data);
        }
      }
    }
  }
}

template <class S>
void attention_vjp(const Attention<S>& p, Index start, Index stop, S* scratch) {
  const Index padded = whole_groups(p.keys), stride = padded + kLineBytes / sizeof(S);
  const Index width = whole_groups(p.width), value_width = whole_groups(p.value_width);
  const auto take = [&](Index size) { return (scratch += size) - size; };
  Panels<S> keys = {take(padded * width), 0}, keys_across = {take(padded * width), 0};
  Panels<S> values_across = {take(padded * value_width), 0};
  Panels<S> queries = {take(kGroup * width), 0}, cotangents = {take(kGroup * value_width), 0};
  S *weights = take(kGroup * stride), *moved = take(kGroup * stride);

  for (Index item = start; item < stop; ++item) {
    const Index n = item / p.heads, h = item % p.heads;
    // Padding, and the positions that a head does not read, have cotangents of exactly zero.
    const auto is_idle = [&](Index query) {
      for (Index t = 0; t < p.copies; ++t) {
        if (!is_zero<S>(rows_of(p.g, t, n, h, query).data, p.value_width, 1)) return false;
      }
      return true;
    };
    Index begin = 0, end = p.queries;
    while (begin < end && is_idle(begin)) ++begin;
    while (begin < end && is_idle(end - 1)) --end;
    keys.fill(rows_of(p.k, 0, n, h, 0), p.keys, p.width);
    keys_across.fill_transposed(rows_of(p.k, 0, n, h, 0), p.keys, p.width);
    values_across.fill_transposed(rows_of(p.v, 0, n, h, 0), p.keys, p.value_width);
    for (Index first = begin; first < end; first += kGroup) {
      const Index count = smaller(kGroup, end - first);
      const Index most = p.causal ? smaller(whole_groups(first + count), p.keys) : p.keys;
      const Matrix<const S> q = rows_of(p.q, 0, n, h, first), out = rows_of(p.out, 0, n, h, first);
      queries.fill(q, count, p.width);
      keys_across.multiply(q.data, q.stride, 1, count, p.width, most, {weights, stride}, false);
      Index seen = 0;
      for (Index i = 0, at = first; i < count; ++i, ++at) {
        const S* mask = p.mask.data ? rows_of(p.mask, 0, n, h, at).data : nullptr;
        const Index own = weigh(weights + i * stride, mask, p.scale,
                                *rows_of(p.logsumexp, 0, n, h, at).data,
                                p.causal ? smaller(at + 1, most) : most, whole_groups(most));
        seen = own > seen ? own : seen;
      }
      const Index columns = smaller(whole_groups(seen), most);
      for (Index t = 0; t < p.copies && seen > 0; ++t) {
        const Matrix<S> g = rows_of(p.g, t, n, h, first);
        values_across.multiply(g.data, g.stride, 1, count, p.value_width, columns, {moved, stride},
                               false);
        for (Index i = 0; i < count; ++i) {
          const S *a = g.data + i * g.stride, *b = out.data + i * out.stride;
          Vector<S> sums = {};
          Index j = 0;
          for (; j + kLanes<S> <= p.value_width; j += kLanes<S>) sums += load(a + j) * load(b + j);
          S mean = sum_lanes<S>(sums);
          for (; j < p.value_width; ++j) mean += a[j] * b[j];
          for (j = i * stride; j < i * stride + seen; j += kLanes<S>) {
            store(moved + j, (load(moved + j) - mean) * load(weights + j) * p.scale);
          }
        }
        cotangents.fill(g, count, p.value_width);
        keys.multiply(moved, stride, 1, count, seen, p.width, rows_of(p.dq, t, n, h, first), true);
        queries.multiply(moved, 1, stride, seen, count, p.width, rows_of(p.dk, t, n, h, 0), true);
        cotangents.multiply(weights, 1, stride, seen, count, p.value_width,
                            rows_of(p.dv, t, n, h, 0), true);
      }
    }
  }
}

}  // namespace
}  // namespace fastlin
