// Whole momentum steps, made of the other kernels. On a small network, calling each of those from
// Python takes as long as running it.
#include <exception>
#include <numeric>

#include "machine.h"
#include "scratch.h"

namespace fastlin {
namespace {

// Samples do not affect each other, so each thread can take all the steps on its own few, and never
// wait for another. Calls body(machine, operands, first sample) for groups of at least `fewest`; or
// once, with all the threads, if equal groups would leave them idle for long.
template <class S, class Body>
void by_samples(Machine machine, const Operands<S, S>& all, Index fewest, Body body) {
  const Index groups = machine.threads, largest = (all.samples + groups - 1) / groups;
  if (all.samples < fewest * groups || 8 * all.samples < 7 * largest * groups) {
    return body(machine, all, 0);
  }
  std::vector<std::exception_ptr> errors(groups);
  for_each_share(machine, machine.threads, all.samples, [&](int share, Index start, Index stop) {
    Operands<S, S> own = all;
    own.offsets.data += start * own.offsets.stride;
    own.velocity.data += start * own.velocity.stride;
    own.samples = stop - start;
    try {
      body(Machine{machine.variant, 1}, own, start);
    } catch (...) {
      errors[share] = std::current_exception();
    }
  });
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

// Writes each sample's sum of squared residuals before each step to `squares`.
template <class S>
void take_factored_steps(Machine machine, const Operands<S, S>& operands, const Steps<S>& p,
                         Matrix<double> squares) {
  const Index T = operands.samples, M = p.examples * p.outputs;
  const Matrix<S> offsets = operands.offsets, velocity = operands.velocity;
  std::vector<S> residual(T * M), share(T * M);
  for (Index step = 0; step < p.count; ++step) {
    Matrix<const S> rows = operands.rows;
    std::fill(residual.begin(), residual.end(), S(0));
    if (rows.data) {
      rows.data += step * M * rows.stride;
      sweep_products<S, S>(machine, {offsets, {}, rows, T, M, operands.segments}, residual.data());
    }
    const auto of_batch = [&](const Layer<S>& layer) {
      const Index each = p.examples * layer.positions;
      return Factored<S>{offsets.data + layer.start,
                         offsets.stride,
                         layer.width,
                         layer.left + step * each * layer.height,
                         layer.right + step * each * layer.width,
                         T,
                         p.outputs,
                         p.examples,
                         layer.positions,
                         layer.height,
                         layer.width,
                         p.count * each * layer.height};
    };
    for (const Layer<S>& layer : p.layers) {
      factored_products(machine, of_batch(layer), share.data());
      for (Index i = 0; i < T * M; ++i) residual[i] += share[i];
    }

    for (Index t = 0; t < T; ++t) {
      S* sample = residual.data() + t * M;
      double total = 0;
      for (Index m = 0; m < M; ++m) {
        const S value = p.target ? sample[m] - p.target[step * M + m] : sample[m];
        total += double(value) * value;
        sample[m] = value / S(M);
      }
      squares.data[step * squares.stride + t] = total;
    }

    for (const Layer<S>& layer : p.layers) {
      const Factored<S> f = of_batch(layer);
      outer_sums<S>(machine, {velocity.data + layer.start,
                              0,
                              velocity.stride,
                              f.width,
                              {f.left, 0, f.output_stride, f.height, 1},
                              {f.right, 0, 0, f.width, 1},
                              1,
                              T,
                              f.height,
                              f.width,
                              f.examples * f.positions,
                              true,
                              {residual.data(), M, f.outputs, f.positions}});
    }
    const Update<S> update = {residual.data(), nullptr, -p.lr, p.momentum};
    if (rows.data) {
      sweep_update<S, S>(machine, {offsets, velocity, rows, T, M, operands.segments},
                         UpdateKind::kStep, update);
    }
    sweep_update<S, S>(machine, {offsets, velocity, {}, T, 0, p.rest}, UpdateKind::kAdvance,
                       update);
  }
}

template <class From, class S>
void copy_rows(Matrix<From> from, Index count, Index width, Matrix<S> to) {
  for (Index i = 0; i < count; ++i) {
    std::copy_n(from.data + i * from.stride, width, to.data + i * to.stride);
  }
}

// As take_factored_steps, for the samples from `first_sample` on.
template <class S>
void take_feature_steps(Machine machine, const Operands<S, S>& operands, const Batches<S>& p,
                        Index first_sample, Matrix<S> squares) {
  const Index T = operands.samples, width = operands.segments.back().second;
  // A sweep spends as long on a short row's ragged end as on the rest. So where enough samples
  // repay it, the steps run on copies that are padded with zeros to whole groups.
  const bool pads = T >= 16 && width < 8 * kGroup && width % kGroup;
  const Index columns = pads ? whole_groups(width) : width;
  const Index copied = pads ? (2 * T + operands.row_count) * columns : 0;
  const Segments segments = {{0, columns}};
  const Scratch<S> copies(1, copied);
  Matrix<S> offsets = operands.offsets, velocity = operands.velocity, piece = {};
  if (pads) {
    std::fill_n(copies.of(0), copied, S(0));
    offsets = {copies.of(0), columns};
    velocity = {offsets.data + T * columns, columns};
    piece = {velocity.data + T * columns, columns};
    copy_rows(operands.offsets, T, width, offsets);
    copy_rows(operands.velocity, T, width, velocity);
  }
  std::vector<S> residual(T * operands.row_count);
  std::vector<double> totals;
  for (size_t step = 0; step + 1 < p.bounds.size(); ++step) {
    const Index start = p.bounds[step], stop = p.bounds[step + 1];
    totals.assign(T, 0);
    // A tall batch goes in pieces, so that each is still in the cache for its second use.
    for (Index first = start; first < stop; first += operands.row_count) {
      const Index M = std::min(operands.row_count, stop - first);
      Matrix<const S> rows = operands.rows;
      rows.data += first * rows.stride;
      if (pads) {
        copy_rows(rows, M, width, piece);
        rows = {piece.data, columns};
      }
      sweep_products<S, S>(machine, {offsets, {}, rows, T, M, segments}, residual.data());
      for (Index t = 0; t < T; ++t) {
        S* values = residual.data() + t * M;
        if (first_sample + t < p.targeted) {
          const S* targets = p.targets + first * p.outputs + (first_sample + t) % p.outputs;
          for (Index m = 0; m < M; ++m) values[m] -= targets[m * p.outputs];
        }
        const S share = 1 / S(stop - start);
        S total = 0;
#ifdef _OPENMP
#pragma omp simd reduction(+ : total)
#endif
        for (Index m = 0; m < M; ++m) {
          total += values[m] * values[m];
          values[m] *= share;
        }
        totals[t] += total;
      }
      const Update<S> update = {residual.data(), nullptr, -p.lr, p.momentum};
      if (first + M < stop) {
        sweep_update<S, S>(machine, {velocity, {}, rows, T, M, segments},
                           UpdateKind::kAccumulate, update);
      } else {
        sweep_update<S, S>(machine, {offsets, velocity, rows, T, M, segments},
                           UpdateKind::kStep, update);
      }
    }
    for (Index t = 0; t < T; ++t) squares.data[step * squares.stride + t] = S(totals[t]);
  }
  if (pads) {
    copy_rows(offsets, T, width, operands.offsets);
    copy_rows(velocity, T, width, operands.velocity);
  }
}

}  // namespace

template <class S>
void factored_steps(Machine machine, const Operands<S, S>& operands, const Steps<S>& p,
                    S* squares) {
  const Index T = operands.samples;
  std::vector<double> each(p.count * T);
  const auto take = [&](Machine own, const Operands<S, S>& some, Index first) {
    take_factored_steps(own, some, p, {each.data() + first, T});
  };
  // Batches come several at a time only if they are small, so that each thread can read them all.
  p.count > 1 ? by_samples(machine, operands, 2, take) : take(machine, operands, 0);
  for (Index step = 0; step < p.count; ++step) {
    squares[step] = S(std::accumulate(each.data() + step * T, each.data() + (step + 1) * T, 0.0));
  }
}

template <class S>
void feature_steps(Machine machine, const Operands<S, S>& operands, const Batches<S>& p,
                   S* squares) {
  const auto take = [&](Machine own, const Operands<S, S>& some, Index first) {
    take_feature_steps(own, some, p, first, {squares + first, operands.samples});
  };
  // Each thread then reads all the features, which takes this many samples to hide.
  by_samples(machine, operands, 16, take);
}

template void feature_steps(Machine, const Operands<float, float>&, const Batches<float>&, float*);
template void feature_steps(Machine, const Operands<double, double>&, const Batches<double>&,
                            double*);
template void factored_steps(Machine, const Operands<float, float>&, const Steps<float>&, float*);
template void factored_steps(Machine, const Operands<double, double>&, const Steps<double>&,
                             double*);

}  // namespace fastlin
