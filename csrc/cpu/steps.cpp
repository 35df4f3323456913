// Whole momentum steps, made of the other kernels. On a small network, calling each of those from
// Python takes as long as running it.
#include <algorithm>

#include "kernels.h"

namespace fastlin {

template <class S>
void factored_steps(Machine machine, const Operands<S, S>& operands, const Steps<S>& p,
                    S* squares) {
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

    double total = 0;
    for (S* sample = residual.data(); sample < residual.data() + T * M; sample += M) {
      for (Index m = 0; m < M; ++m) {
        const S value = p.target ? sample[m] - p.target[step * M + m] : sample[m];
        total += double(value) * value;
        sample[m] = value / S(M);
      }
    }
    squares[step] = S(total);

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

template <class S>
void feature_steps(Machine machine, const Operands<S, S>& operands, const Batches<S>& p,
                   S* squares) {
  const Index T = operands.samples;
  const Matrix<S> offsets = operands.offsets, velocity = operands.velocity;
  std::vector<S> residual;
  std::vector<double> totals;
  for (size_t step = 0; step + 1 < p.bounds.size(); ++step) {
    const Index start = p.bounds[step], stop = p.bounds[step + 1];
    totals.assign(T, 0);
    // A tall batch goes in pieces, so that each is still in the cache for its second use.
    for (Index first = start; first < stop; first += operands.row_count) {
      const Index M = std::min(operands.row_count, stop - first);
      Matrix<const S> rows = operands.rows;
      rows.data += first * rows.stride;
      residual.assign(T * M, S(0));
      sweep_products<S, S>(machine, {offsets, {}, rows, T, M, operands.segments}, residual.data());
      for (Index t = 0; t < T; ++t) {
        for (Index m = 0; m < M; ++m) {
          S& value = residual[t * M + m];
          if (t < p.targeted) value -= p.targets[(first + m) * p.outputs + t % p.outputs];
          totals[t] += double(value) * value;
          value /= S(stop - start);
        }
      }
      const Update<S> update = {residual.data(), nullptr, -p.lr, p.momentum};
      if (first + M < stop) {
        sweep_update<S, S>(machine, {velocity, {}, rows, T, M, operands.segments},
                           UpdateKind::kAccumulate, update);
      } else {
        sweep_update<S, S>(machine, {offsets, velocity, rows, T, M, operands.segments},
                           UpdateKind::kStep, update);
      }
    }
    for (Index t = 0; t < T; ++t) squares[step * T + t] = S(totals[t]);
  }
}

template void feature_steps(Machine, const Operands<float, float>&, const Batches<float>&, float*);
template void feature_steps(Machine, const Operands<double, double>&, const Batches<double>&,
                            double*);
template void factored_steps(Machine, const Operands<float, float>&, const Steps<float>&, float*);
template void factored_steps(Machine, const Operands<double, double>&, const Steps<double>&,
                             double*);

}  // namespace fastlin
