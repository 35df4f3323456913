// Cuts a sweep into tiles that fit the cache, and presents each as the inner loops need it.
#pragma once

#include "machine.h"
#include "scratch.h"

namespace fastlin {

template <class S, class R>
class Tiling {
 public:
  Tiling(Machine machine, const Operands<S, R>& operands)
      : machine_(machine),
        operands_(operands),
        length_(tile_length(operands.row_count)),
        spans_(cut(operands.segments, length_)),
        shares_(share_count(machine, spans_.size(), elements())),
        // The extra line keeps the rows' copies out of each other's cache sets.
        stride_(length_ + kLineBytes / sizeof(S)),
        rows_(shares_, operands.row_count * stride_),
        ragged_(shares_, 2 * operands.samples * kGroup),
        runs_(shares_, 2 * operands.samples + operands.row_count) {}

  int shares() const { return shares_; }

  // Calls visit(share, tile) for every tile. `writes` says whether it changes the state.
  template <class Visit>
  void for_each(bool writes, Visit visit) const {
    for_each_share(machine_, shares_, spans_.size(), [&](int share, Index start, Index stop) {
      for (Index i = start; i < stop; ++i) {
        const Span span = spans_[i];
        const Matrix<S> d = from_column(operands_.offsets, span.state);
        const Matrix<S> w = from_column(operands_.velocity, span.state);
        const Index columns = std::max(span.length, kGroup);
        const Matrix<const S> rows = rows_of(span, columns, rows_.of(share));
        Tile<S> tile = {d, w, rows, operands_.samples, operands_.row_count, columns, {}};
        if (i + 1 < stop) tile.upcoming = list_runs(spans_[i + 1], runs_.of(share));
        if (span.length >= kGroup) {
          visit(share, tile);
          continue;
        }
        tile.offsets = pad(d, span.length, ragged_.of(share));
        tile.velocity = pad(w, span.length, ragged_.of(share) + tile.samples * kGroup);
        visit(share, tile);
        if (writes) {
          copy_state(tile.offsets, span.length, d);
          copy_state(tile.velocity, span.length, w);
        }
      }
    });
  }

 private:
  // Whole groups of columns, or the ragged end of a segment, which is less than one.
  struct Span {
    Index state, packed, length;
  };

  // A tile and the next should fit the second-level cache together. The length does not depend on
  // the number of samples, so neither does the rounding of any one sample's products.
  static Index tile_length(Index row_count) {
    constexpr Index kRowBytes = 128 << 10, kLongest = 2048;
    if (row_count == 0) return 32 * kLongest;  // nothing is reused, and long runs stream best
    const Index fitting = kRowBytes / Index(sizeof(S)) / row_count;
    return std::clamp(fitting / kGroup * kGroup, 4 * kGroup, kLongest);
  }

  static std::vector<Span> cut(const Segments& segments, Index longest) {
    std::vector<Span> spans;
    Index packed = 0;
    for (auto [at, stop] : segments) {
      while (at < stop) {
        Index length = std::min(stop - at, longest);
        if (length > kGroup) length -= length % kGroup;
        spans.push_back({at, packed, length});
        at += length, packed += length;
      }
    }
    return spans;
  }

  template <class T>
  static Matrix<T> from_column(Matrix<T> matrix, Index column) {
    return {matrix.data ? matrix.data + column : nullptr, matrix.stride};
  }

  Index elements() const {
    const Index width = spans_.empty() ? 0 : spans_.back().packed + spans_.back().length;
    return width * (operands_.samples + operands_.row_count);
  }

  Upcoming list_runs(Span span, Run* runs) const {
    Index count = 0;
    const auto add = [&](auto matrix, Index rows, Index column) {
      for (Index i = 0; matrix.data && i < rows; ++i) {
        const auto* start = matrix.data + i * matrix.stride + column;
        runs[count++] = {reinterpret_cast<const char*>(start),
                         reinterpret_cast<const char*>(start + span.length)};
      }
    };
    add(operands_.rows, operands_.row_count, span.packed);
    add(operands_.offsets, operands_.samples, span.state);
    add(operands_.velocity, operands_.samples, span.state);
    return {runs, count};
  }

  // The span's rows in the state's type, padded with zeros to `columns`.
  Matrix<const S> rows_of(Span span, Index columns, S* packed) const {
    if constexpr (std::is_same_v<R, S>) {
      // An aligned copy pays only if it is reused often: a third faster at 100 samples and 64 rows,
      // a fifth slower at 10 and 8.
      const bool reused = operands_.samples >= 32 && operands_.row_count >= 16;
      if (!reused && span.length == columns) return from_column(operands_.rows, span.packed);
    }
    for (Index m = 0; m < operands_.row_count; ++m) {
      const R* from = operands_.rows.data + m * operands_.rows.stride + span.packed;
      S* to = packed + m * stride_;
      if constexpr (std::is_same_v<R, S>) {
        std::copy_n(from, span.length, to);
      } else {
        machine_.variant->widen(from, span.length, to);
      }
      std::fill(to + span.length, to + columns, S(0));
    }
    return {packed, stride_};
  }

  void copy_state(Matrix<S> from, Index length, Matrix<S> to) const {
    if (!from.data) return;
    for (Index t = 0; t < operands_.samples; ++t) {
      std::copy_n(from.data + t * from.stride, length, to.data + t * to.stride);
    }
  }

  // A ragged end of the state, padded with zeros to one group.
  Matrix<S> pad(Matrix<S> state, Index length, S* padded) const {
    if (!state.data) return state;
    std::fill_n(padded, operands_.samples * kGroup, S(0));
    copy_state(state, length, {padded, kGroup});
    return {padded, kGroup};
  }

  Machine machine_;
  const Operands<S, R>& operands_;
  Index length_;
  std::vector<Span> spans_;
  int shares_;
  Index stride_;
  Scratch<S> rows_, ragged_;
  Scratch<Run> runs_;
};

}  // namespace fastlin
