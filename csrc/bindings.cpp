// fastlin._cpu_ext. It takes addresses, so one binary serves every version of torch, and relies on
// fastlin/_kernels/cpu.py to have checked the tensors behind them.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <stdexcept>
#include <string>
#include <tuple>

#include "cpu/kernels.h"

namespace py = pybind11;
using namespace fastlin;

namespace {

// An address and the stride between rows. Address zero stands for an absent operand.
using Strided = std::pair<uintptr_t, Index>;
// The name of a variant and a number of threads.
using MachineName = std::pair<std::string, int>;

template <class T>
T* pointer(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

template <class T>
Matrix<T> matrix(Strided strided) {
  return {pointer<T>(strided.first), strided.second};
}

Machine find_machine(const MachineName& name) {
  static const auto supported = supported_variants();
  for (const Variant* variant : supported) {
    if (name.first == variant->name) return {variant, name.second};
  }
  throw std::invalid_argument("this processor cannot run " + name.first);
}

// Calls body(S{}, R{}) with the types of the state and the rows that go with the rows' dtype.
template <class Body>
void with_types(const std::string& dtype, Body body) {
  if (dtype == "float32") return body(float{}, float{});
  if (dtype == "float64") return body(double{}, double{});
  if (dtype == "bfloat16") return body(float{}, BFloat16{});
  throw std::invalid_argument("no kernel takes " + dtype);
}

void products(const MachineName& machine, const std::string& dtype, Strided offsets,
              Strided velocity, Strided rows, Index samples, Index row_count,
              const Segments& segments, uintptr_t out) {
  with_types(dtype, [&](auto s, auto r) {
    using S = decltype(s);
    using R = decltype(r);
    sweep_products<S, R>(
        find_machine(machine),
        {matrix<S>(offsets), matrix<S>(velocity), matrix<const R>(rows), samples, row_count,
         segments},
        pointer<S>(out));
  });
}

template <UpdateKind kind>
void update(const MachineName& machine, const std::string& dtype, Strided offsets, Strided velocity,
            Strided rows, Index samples, Index row_count, const Segments& segments, uintptr_t first,
            uintptr_t second, double a, double b) {
  with_types(dtype, [&](auto s, auto r) {
    using S = decltype(s);
    using R = decltype(r);
    sweep_update<S, R>(
        find_machine(machine),
        {matrix<S>(offsets), matrix<S>(velocity), matrix<const R>(rows), samples, row_count,
         segments},
        kind, {pointer<S>(first), pointer<S>(second), S(a), S(b)});
  });
}

void normal(const MachineName& machine, const std::string& dtype, Strided out, Index samples,
            Index width, uint64_t seed, double deviation, uint32_t first_sample,
            uint64_t first_index, uint32_t stream) {
  with_types(dtype, [&](auto s, auto) {
    using S = decltype(s);
    fill_normal(find_machine(machine), matrix<S>(out), samples, width, {seed, first_sample, stream},
                first_index, S(deviation));
  });
}

void convolve(const MachineName& machine, uintptr_t out, uintptr_t x, uintptr_t filters,
              Index by_input, Index by_output, Index images, Index height, Index width,
              Index inputs, Index outputs, bool add) {
  convolve_3x3(find_machine(machine),
               {pointer<float>(out), pointer<float>(x), pointer<float>(filters), by_input,
                by_output, height, width, inputs, outputs, add, nullptr, 0, 0},
               images);
}

// An address, then a stride for each axis that does not have unit stride.
template <int Axes>
using Stack = std::pair<uintptr_t, std::array<Index, Axes>>;

template <class S>
Factor<S> factor(const Stack<4>& stack) {
  const auto [outer, inner, position, entry] = stack.second;
  return {pointer<S>(stack.first), outer, inner, position, entry};
}

template <bool entrywise>
void sums(const MachineName& machine, const std::string& dtype, Stack<3> out, Stack<4> left,
          Stack<4> right, std::array<Index, 5> sizes, bool add, Stack<3> mixing) {
  with_types(dtype, [&](auto s, auto) {
    using S = decltype(s);
    const auto &to = out.second, &by = mixing.second;
    (entrywise ? entry_sums<S> : outer_sums<S>)(find_machine(machine),
                                                {pointer<S>(out.first),
                                                 to[0],
                                                 to[1],
                                                 to[2],
                                                 factor<S>(left),
                                                 factor<S>(right),
                                                 sizes[0],
                                                 sizes[1],
                                                 sizes[2],
                                                 sizes[3],
                                                 sizes[4],
                                                 add,
                                                 {pointer<S>(mixing.first), by[0], by[1], by[2]}});
  });
}

void factored(const MachineName& machine, const std::string& dtype, Stack<2> weights,
              uintptr_t left, uintptr_t right, std::array<Index, 6> sizes, uintptr_t out) {
  with_types(dtype, [&](auto s, auto) {
    using S = decltype(s);
    factored_products<S>(
        find_machine(machine),
        {pointer<S>(weights.first), weights.second[0], weights.second[1], pointer<S>(left),
         pointer<S>(right), sizes[0], sizes[1], sizes[2], sizes[3], sizes[4], sizes[5],
         sizes[2] * sizes[3] * sizes[4]},
        pointer<S>(out));
  });
}

void cross(const MachineName& machine, const std::string& dtype, Strided out, Index rows,
           Index columns, const std::vector<std::tuple<Strided, Strided, Index>>& factors) {
  with_types(dtype, [&](auto s, auto) {
    using S = decltype(s);
    std::vector<Paired<S>> pairs;
    for (const auto& [mine, theirs, width] : factors) {
      pairs.push_back({matrix<const S>(mine), matrix<const S>(theirs), width});
    }
    factored_cross<S>(find_machine(machine),
                      {matrix<S>(out), pairs.data(), Index(pairs.size()), rows, columns});
  });
}

// A first column, the addresses of the two factors, then positions, height and width.
using LayerAt = std::tuple<Index, uintptr_t, uintptr_t, Index, Index, Index>;

void steps(const MachineName& machine, const std::string& dtype, Strided offsets, Strided velocity,
           Strided rows, Index samples, Index row_count, const Segments& segments,
           const Segments& rest, const std::vector<LayerAt>& layers, uintptr_t target,
           std::array<Index, 3> sizes, double lr, double momentum, uintptr_t out) {
  with_types(dtype, [&](auto s, auto) {
    using S = decltype(s);
    Steps<S> job = {{}, rest, pointer<S>(target), sizes[0], sizes[1], sizes[2], S(lr), S(momentum)};
    for (const auto& [start, left, right, positions, height, width] : layers) {
      job.layers.push_back({start, pointer<S>(left), pointer<S>(right), positions, height, width});
    }
    factored_steps<S>(
        find_machine(machine),
        {matrix<S>(offsets), matrix<S>(velocity), matrix<const S>(rows), samples, row_count,
         segments},
        job, pointer<S>(out));
  });
}

void batch_steps(const MachineName& machine, const std::string& dtype, Strided offsets,
                 Strided velocity, Strided rows, Index samples, Index row_count,
                 const Segments& segments, const std::vector<Index>& bounds, uintptr_t targets,
                 Index outputs, Index targeted, double lr, double momentum, uintptr_t out) {
  with_types(dtype, [&](auto s, auto) {
    using S = decltype(s);
    feature_steps<S>(find_machine(machine),
                     {matrix<S>(offsets), matrix<S>(velocity), matrix<const S>(rows), samples,
                      row_count, segments},
                     {bounds, pointer<S>(targets), outputs, targeted, S(lr), S(momentum)},
                     pointer<S>(out));
  });
}

void tapped(const MachineName& machine, const std::string& dtype, uintptr_t out, Stack<3> x,
            uintptr_t taps, uintptr_t filters, std::array<Index, 6> sizes) {
  with_types(dtype, [&](auto s, auto) {
    using S = decltype(s);
    apply_taps<S>(find_machine(machine),
                  {pointer<S>(out), pointer<S>(x.first), x.second[0], x.second[1], x.second[2],
                   pointer<Index>(taps), pointer<S>(filters), sizes[0], sizes[1], sizes[2],
                   sizes[3], sizes[4], sizes[5]});
  });
}

void move_channels(const MachineName& machine, const std::string& dtype, uintptr_t x,
                   std::array<Index, 3> shape, uintptr_t out) {
  with_types(dtype, [&](auto s, auto) {
    using S = decltype(s);
    channels_last<S>(find_machine(machine), pointer<S>(x), shape[0], shape[1], shape[2],
                     pointer<S>(out));
  });
}

void pool(const MachineName& machine, const std::string& dtype, uintptr_t x, Index planes,
          std::array<Index, 5> down, std::array<Index, 5> across, uintptr_t out,
          uintptr_t winners) {
  const auto axis = [](auto of) { return PooledAxis{of[0], of[1], of[2], of[3], of[4]}; };
  with_types(dtype, [&](auto s, auto) {
    using S = decltype(s);
    max_pool(find_machine(machine), pointer<S>(x), planes, axis(down), axis(across),
             pointer<S>(out), pointer<Index>(winners));
  });
}

void squash(const MachineName& machine, uintptr_t x, Index count, uintptr_t out) {
  hyperbolic_tangents(find_machine(machine), pointer<float>(x), count, pointer<float>(out));
}

void unnormalise(const MachineName& machine, const std::string& dtype, std::array<uintptr_t, 5> at,
                 std::array<Index, 3> shape, bool centred) {
  with_types(dtype, [&](auto s, auto) {
    using S = decltype(s);
    const auto of = pointer<S>;
    layer_norm_vjp<S>(find_machine(machine), {of(at[0]), of(at[1]), of(at[2]), of(at[3]), of(at[4]),
                                              shape[0], shape[1], shape[2], centred});
  });
}

void find_live(const MachineName& machine, const std::string& dtype, Stack<4> g,
               std::array<Index, 4> sizes, uintptr_t out) {
  with_types(dtype, [&](auto s, auto) {
    live_positions(find_machine(machine), factor<decltype(s)>(g), sizes[0], sizes[1], sizes[2],
                   sizes[3], pointer<bool>(out));
  });
}

void unpool(const MachineName& machine, const std::string& dtype, uintptr_t g, uintptr_t winners,
            uintptr_t out, std::array<Index, 4> sizes) {
  with_types(dtype, [&](auto s, auto) {
    using S = decltype(s);
    max_pool_vjp(find_machine(machine), pointer<S>(g), pointer<Index>(winners), pointer<S>(out),
                 sizes[0], sizes[1], sizes[2], sizes[3]);
  });
}

template <class T>
Heads<T> heads(const Stack<4>& of) {
  return {pointer<T>(of.first), of.second[0], of.second[1], of.second[2], of.second[3]};
}

template <bool forward>
void attend(const MachineName& machine, const std::string& dtype, std::array<Stack<4>, 10> at,
            std::array<Index, 7> sizes, bool causal, double scale) {
  with_types(dtype, [&](auto s, auto) {
    using S = decltype(s);
    const auto read = heads<const S>;
    (forward ? attention_jvp<S> : attention_vjp<S>)(
        find_machine(machine),
        {read(at[0]), read(at[1]), read(at[2]), read(at[3]), read(at[4]), read(at[5]),
         heads<S>(at[6]), heads<S>(at[7]), heads<S>(at[8]), heads<S>(at[9]), sizes[0], sizes[1],
         sizes[2], sizes[3], sizes[4], sizes[5], sizes[6], causal, S(scale)});
  });
}

// An address, two strides and a shape.
using SketchAt = std::tuple<uintptr_t, Index, Index, Index, Index, Index>;
// The matrices, the address of their signs, their width and their folded length.
using SideAt = std::tuple<Stack<4>, uintptr_t, Index, Index>;

template <class S>
Sketch<S> sketch(const SketchAt& at) {
  const auto [address, example, output, examples, outputs, width] = at;
  return {pointer<S>(address), example, output, examples, outputs, width};
}

template <class R>
Side<R> side(const SideAt& at) {
  const auto& [values, signs, width, length] = at;
  return {factor<R>(values), pointer<R>(signs), width, length};
}

template <class T>
ByPosition<T> by_position(const Stack<2>& of) {
  return {pointer<T>(of.first), of.second[0], of.second[1]};
}

void check_shifts(bool fit) {
  if (!fit) throw std::invalid_argument("a shift puts its row outside the sketch");
}

void hash_rows(const MachineName& machine, const std::string& dtype, SketchAt out, SideAt rows,
               Stack<2> row_signs, Stack<2> shifts, Index positions) {
  with_types(dtype, [&](auto s, auto r) {
    using S = decltype(s);
    using R = decltype(r);
    check_shifts(sketch_rows<S, R>(
        find_machine(machine), sketch<S>(out),
        {side<R>(rows), by_position<R>(row_signs), by_position<Index>(shifts), positions}));
  });
}

void hash_products(const MachineName& machine, const std::string& dtype, SketchAt out, SideAt left,
                   SideAt right, uintptr_t shifts, Index positions) {
  with_types(dtype, [&](auto s, auto r) {
    using S = decltype(s);
    using R = decltype(r);
    check_shifts(
        sketch_products<S, R>(find_machine(machine), sketch<S>(out),
                              {side<R>(left), side<R>(right), pointer<Index>(shifts), positions}));
  });
}

void hash_filters(const MachineName& machine, SketchAt out, std::array<uintptr_t, 5> at,
                  std::array<Index, 6> sizes) {
  const auto read = pointer<float>;
  check_shifts(sketch_filters(find_machine(machine), sketch<float>(out),
                              {read(at[0]), read(at[1]), sizes[0], sizes[1], sizes[2], sizes[3],
                               sizes[4], read(at[2]), read(at[3]), pointer<Index>(at[4]), sizes[5]}));
}

void add_units(const MachineName& machine, const std::string& dtype, uintptr_t blocks,
               std::array<Index, 3> shape, Index size, double floor, uintptr_t out) {
  with_types(dtype, [&](auto s, auto) {
    using S = decltype(s);
    sketch_units<S>(find_machine(machine),
                    {pointer<S>(blocks), shape[0], shape[1], shape[2], size, floor},
                    pointer<S>(out));
  });
}

void fold_rings(const MachineName& machine, const std::string& dtype, Strided rows, uintptr_t mixer,
                uintptr_t order, std::array<Index, 4> sizes, uintptr_t out) {
  with_types(dtype, [&](auto s, auto) {
    using S = decltype(s);
    const auto [count, buckets, group, width] = sizes;
    const Rings<S> rings = {
        matrix<const S>(rows), pointer<S>(mixer), pointer<Index>(order), count, buckets, group};
    sketch_rings(find_machine(machine), rings, width, pointer<S>(out));
  });
}

std::vector<std::string> variant_names() {
  std::vector<std::string> names;
  for (const Variant* variant : supported_variants()) names.emplace_back(variant->name);
  return names;
}

}  // namespace

PYBIND11_MODULE(_cpu_ext, module) {
  const py::call_guard<py::gil_scoped_release> without_gil;
  module.def("variants", variant_names);
  module.def("threaded", threaded);
  module.def("products", products, without_gil);
  module.def("accumulate", update<UpdateKind::kAccumulate>, without_gil);
  module.def("step", update<UpdateKind::kStep>, without_gil);
  module.def("block_update", update<UpdateKind::kBlockUpdate>, without_gil);
  module.def("advance", update<UpdateKind::kAdvance>, without_gil);
  module.def("fill_normal", normal, without_gil);
  module.def("outer_sums", sums<false>, without_gil);
  module.def("entry_sums", sums<true>, without_gil);
  module.def("channels_last", move_channels, without_gil);
  module.def("apply_taps", tapped, without_gil);
  module.def("factored_products", factored, without_gil);
  module.def("factored_cross", cross, without_gil);
  module.def("factored_steps", steps, without_gil);
  module.def("feature_steps", batch_steps, without_gil);
  module.def("tanh", squash, without_gil);
  module.def("layer_norm_vjp", unnormalise, without_gil);
  module.def("live_positions", find_live, without_gil);
  module.def("max_pool", pool, without_gil);
  module.def("max_pool_vjp", unpool, without_gil);
  module.def("attention_jvp", attend<true>, without_gil);
  module.def("attention_vjp", attend<false>, without_gil);
  module.def("convolve_3x3", convolve, without_gil);
  module.def("sketch_rows", hash_rows, without_gil);
  module.def("sketch_filters", hash_filters, without_gil);
  module.def("sketch_products", hash_products, without_gil);
  module.def("sketch_rings", fold_rings, without_gil);
  module.def("sketch_units", add_units, without_gil);
}
