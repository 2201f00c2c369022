// steerx._C. An op's arguments arrive as one tuple in the order of its struct, with tensors for pointers.
// The module is private: steerx/ops checks shapes, dtypes, devices and strides before it calls in here.
#include <pybind11/pybind11.h>

#include <stdexcept>
#include <type_traits>

#include "common/cuda_api.h"
#include "cpu/ops.h"
#include "cpu/threads.h"
#include "signature.h"

namespace py = pybind11;

namespace steerx {
namespace {

bool lacks_storage(py::handle tensor) {
  return !py::bool_(tensor.attr("untyped_storage")().attr("data_ptr")()) && py::bool_(tensor.attr("numel")());
}

void* data_pointer(py::handle tensor) {
  if (tensor.is_none()) return nullptr;
  static PyObject* const method = PyUnicode_InternFromString("data_ptr");
  const auto address = py::reinterpret_steal<py::object>(PyObject_CallMethodNoArgs(tensor.ptr(), method));
  if (!address) throw py::error_already_set();
  void* pointer = PyLong_AsVoidPtr(address.ptr());
  // A view of freed storage points at its offset from null. Real addresses are seldom this low.
  if (reinterpret_cast<uintptr_t>(pointer) < (uint64_t{1} << 40) && lacks_storage(tensor)) {
    throw py::value_error("a tensor argument has no storage; it may have been freed or offloaded");
  }
  return pointer;
}

// Converts to the type of the struct field that it initialises.
struct Field {
  py::handle value;

  template <typename T>
  operator T() const {
    if constexpr (std::is_pointer_v<T>) {
      return static_cast<T>(data_pointer(value));
    } else if constexpr (std::is_enum_v<T>) {
      return static_cast<T>(value.cast<int32_t>());
    } else {
      return value.cast<T>();
    }
  }
};

template <typename Args, size_t... Index>
Args unpack(const py::tuple& fields, std::index_sequence<Index...>) {
  if (fields.size() != sizeof...(Index)) throw py::type_error("wrong number of kernel arguments");
  return Args{Field{PyTuple_GET_ITEM(fields.ptr(), Index)}...};
}

// The number of fields in each struct.
template <typename Args>
constexpr size_t kFields = 0;
template <>
constexpr size_t kFields<SelectArgs> = 11;
template <>
constexpr size_t kFields<MarginsArgs> = 11;
template <>
constexpr size_t kFields<ShiftArgs> = 16;
template <>
constexpr size_t kFields<HeadArgs> = 22;
template <>
constexpr size_t kFields<SaeEncodeArgs> = 12;
template <>
constexpr size_t kFields<SaeDecodeArgs> = 11;
template <>
constexpr size_t kFields<cpu::LinearArgs> = 10;
template <>
constexpr size_t kFields<cpu::AttentionArgs> = 25;

template <typename Args>
Args unpack(const py::tuple& fields) {
  return unpack<Args>(fields, std::make_index_sequence<kFields<Args>>{});
}

template <typename Args>
auto cpu_op(void (*op)(const cpu::Kernels&, const Args&, int)) {
  return [op](const cpu::Kernels& kernels, const py::tuple& fields, int threads) {
    const Args args = unpack<Args>(fields);
    const py::gil_scoped_release unlocked;
    op(kernels, args, threads);
  };
}

template <typename Table>
const Table* table_at(uintptr_t address) {
  return reinterpret_cast<const Table*>(address);
}

// The instruction sets that were built, best first. One that this processor lacks maps to None.
py::dict instruction_sets() {
  py::dict tables;
  const auto add = [&](const char* name, bool supported, const cpu::Kernels* (*table)()) {
    tables[name] = py::cast(supported ? table() : nullptr, py::return_value_policy::reference);
  };
#ifdef __x86_64__
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");  // these all have F16C
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  add("avx512", avx512, steerx_avx512_kernels);
  add("avx2", avx2, steerx_avx2_kernels);
#endif
  add("portable", true, steerx_portable_kernels);
  return tables;
}

void bind_cpu(py::module_& module) {
  py::class_<cpu::Kernels>(module, "CpuKernels")
      .def_static("at", table_at<cpu::Kernels>, py::return_value_policy::reference)
      .def("select_candidates", cpu_op(cpu::select_candidates))
      .def("candidate_margins", cpu_op(cpu::candidate_margins))
      .def("shift_logits", cpu_op(cpu::shift_logits))
      .def("head_shift", cpu_op(cpu::head_shift))
      .def("sae_encode", cpu_op(cpu::sae_encode))
      .def("sae_decode", cpu_op(cpu::sae_decode))
      .def("linear", cpu_op(cpu::linear))
      .def("sibling_attention", cpu_op(cpu::sibling_attention));
  module.def("instruction_sets", instruction_sets);
  module.def("has_openmp", cpu::has_openmp);
}

void raise_on(const char* error) {
  if (error) throw std::runtime_error(std::string("steerx's CUDA kernel failed to launch: ") + error);
}

void* stream_at(uintptr_t address) { return reinterpret_cast<void*>(address); }

// For a launcher that needs no workspace.
template <typename Args>
auto cuda_op(const char* (*cuda::Api::*launcher)(const Args&, void*)) {
  return [launcher](const cuda::Api& api, const py::tuple& fields, uintptr_t stream, const py::function&) {
    raise_on((api.*launcher)(unpack<Args>(fields), stream_at(stream)));
  };
}

template <typename Args>
auto cuda_op(const char* (*cuda::Api::*launcher)(const Args&, void*, void*),
             int64_t (*cuda::Api::*workspace_bytes)(const Args&)) {
  return [=](const cuda::Api& api, const py::tuple& fields, uintptr_t stream, const py::function& allocate) {
    const Args args = unpack<Args>(fields);
    const py::object workspace = allocate((api.*workspace_bytes)(args));
    raise_on((api.*launcher)(args, data_pointer(workspace), stream_at(stream)));
  };
}

void bind_cuda(py::module_& module) {
  using cuda::Api;
  py::class_<Api>(module, "CudaKernels")
      .def_static("at", table_at<Api>, py::return_value_policy::reference)
      .def_readonly("toolkit", &Api::toolkit)
      .def_readonly("architectures", &Api::architectures)
      .def("driver_version", [](const Api& api) { return api.driver_version(); })
      .def("select_candidates", cuda_op(&Api::select_candidates, &Api::select_candidates_workspace))
      .def("candidate_margins", cuda_op(&Api::candidate_margins))
      .def("shift_logits", cuda_op(&Api::shift_logits))
      .def("head_shift", cuda_op(&Api::head_shift, &Api::head_shift_workspace))
      .def("sae_encode", cuda_op(&Api::sae_encode))
      .def("sae_decode", cuda_op(&Api::sae_decode));
  module.attr("cuda") = py::cast(steerx_cuda_api(), py::return_value_policy::reference);
}

}  // namespace
}  // namespace steerx

PYBIND11_MODULE(_C, module) {
  steerx::bind_cpu(module);
  steerx::bind_cuda(module);
  steerx::Signature::torch();
  module.def("signature", steerx::Signature::of);
}
