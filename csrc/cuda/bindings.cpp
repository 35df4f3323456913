// The Python module. It reads tensors through their Python methods, so it needs no torch headers
// and one build serves every version of torch.
#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>

#include "launchers.h"

namespace py = pybind11;
using namespace fastlin;

namespace pybind11::detail {

template <>
struct type_caster<Array> {
  PYBIND11_TYPE_CASTER(Array, const_name("torch.Tensor | None"));

  bool load(handle tensor, bool) {
    if (tensor.is_none()) return true;
    const tuple sizes = tensor.attr("shape"), strides = tensor.attr("stride")();
    if (sizes.size() > 4) return false;
    value.data = reinterpret_cast<void*>(tensor.attr("data_ptr")().cast<std::uintptr_t>());
    for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
      value.size[axis] = sizes[axis].cast<Index>();
      value.stride[axis] = value.size[axis] == 1 ? 0 : strides[axis].cast<Index>();
    }
    return true;
  }
};

}  // namespace pybind11::detail

PYBIND11_MODULE(_cuda_ext, module) {
  module.doc() = "Launchers of fastlin's CUDA kernels. They trust fastlin._kernels.cuda's checks.";

  py::enum_<Dtype>(module, "Dtype")
      .value("float32", Dtype::float32)
      .value("float64", Dtype::float64)
      .value("bfloat16", Dtype::bfloat16);
  py::class_<Queue>(module, "Queue").def(py::init<int, std::uintptr_t, Dtype, Queue::Allocate>());
  using Pair = std::array<Index, 2>;
  py::class_<Window>(module, "Window")
      .def(py::init([](Pair size, Pair stride, Pair padding, bool count_padding, Index divisor) {
        return Window{{size[0], size[1]},
                      {stride[0], stride[1]},
                      {padding[0], padding[1]},
                      count_padding,
                      divisor};
      }));

  module.def("runtime_fault", runtime_fault);
  module.def("layer_norm_jvp", layer_norm_jvp);
  module.def("layer_norm_vjp", layer_norm_vjp);
  module.def("batch_norm_jvp", batch_norm_jvp);
  module.def("batch_norm_vjp", batch_norm_vjp);
  module.def("activation_product", activation_product);
  module.def("softmax_product", softmax_product);
  module.def("max_pool_jvp", max_pool_jvp);
  module.def("max_pool_vjp", max_pool_vjp);
  module.def("avg_pool_jvp", avg_pool_jvp);
  module.def("avg_pool_vjp", avg_pool_vjp);
  module.def("embedding_jvp", embedding_jvp);
  module.def("embedding_accumulate", embedding_accumulate);
}
