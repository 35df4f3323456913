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

template void factored_steps(Machine, const Operands<float, float>&, const Steps<float>&, float*);
template void factored_steps(Machine, const Operands<double, double>&, const Steps<double>&,
                             double*);

}  // namespace fastlin
