// The eager route for ordinary calls. Torch's dispatcher and the checks in Python take longer than a small
// kernel does, so these functions recognise arguments that are valid and already in the kernels' form,
// allocate the outputs and launch. For anything else they return None, and the registered op converts the
// arguments or says what is wrong with them.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <initializer_list>
#include <optional>

#include "common/dtype.h"

namespace steerx::shortcut {

namespace py = pybind11;

// Python objects that are looked up once, on import, and never released.
struct Torch {
  static py::handle intern(const char* text) { return PyUnicode_InternFromString(text); }
  static py::handle find(const char* name, const char* module = "torch") {
    return py::object(py::module_::import(module).attr(name)).release();
  }

  py::handle tensor = find("Tensor"), parameter = find("Parameter", "torch.nn"), empty = find("empty");
  py::handle float32 = find("float32"), int32 = find("int32"), int64 = find("int64"),
             strided = find("strided");
  std::array<py::handle, 3> dtypes{float32, find("bfloat16"), find("float16")};  // in the order of DType
  py::handle shape = intern("shape"), dtype = intern("dtype"), device = intern("device"),
             layout = intern("layout"), is_nested = intern("is_nested"), is_neg = intern("is_neg"),
             is_contiguous = intern("is_contiguous"), stride = intern("stride");
  py::handle select = intern("select_candidates"), margins = intern("candidate_margins"),
             shift = intern("shift_logits");
  py::handle empty_keywords = py::make_tuple(dtype, device).release();
};

inline const Torch& torch() {
  static const Torch objects;
  return objects;
}

inline py::object checked(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

inline py::object call(py::handle object, py::handle method) {
  return checked(PyObject_CallMethodNoArgs(object.ptr(), method.ptr()));
}

inline bool is_true(py::handle value) { return value.ptr() == Py_True; }

// A dense tensor of up to three dimensions whose memory holds its values. `rank` is -1 for anything else.
struct Plain {
  int rank = -1;
  std::array<int64_t, 3> sizes{};
  py::object dtype, device;
  bool contiguous = false;

  explicit Plain(py::handle value) {
    const Torch& t = torch();
    const py::handle type = py::type::handle_of(value);
    if (!type.is(t.tensor) && !type.is(t.parameter)) return;
    if (!py::getattr(value, t.layout).is(t.strided) || is_true(py::getattr(value, t.is_nested))) return;
    const py::object shape = py::getattr(value, t.shape);
    if (PyTuple_GET_SIZE(shape.ptr()) > 3 || is_true(call(value, t.is_neg))) return;
    rank = static_cast<int>(PyTuple_GET_SIZE(shape.ptr()));
    for (int i = 0; i < rank; ++i) sizes[i] = PyLong_AsLongLong(PyTuple_GET_ITEM(shape.ptr(), i));
    dtype = py::getattr(value, t.dtype);
    device = py::getattr(value, t.device);
    contiguous = is_true(call(value, t.is_contiguous));
  }

  // Whether it can be an op's first argument: not empty, and of a kernel dtype.
  bool leads(int expected_rank) const {
    return rank == expected_rank && dtype_code() < 3 && !std::count(sizes.begin(), sizes.begin() + rank, 0);
  }

  int dtype_code() const {
    const auto& dtypes = torch().dtypes;
    return std::find_if(dtypes.begin(), dtypes.end(), [&](py::handle d) { return d.is(dtype); }) -
           dtypes.begin();
  }

  bool is(std::initializer_list<int64_t> shape, py::handle expected_dtype, const Plain& lead) const {
    return rank == static_cast<int>(shape.size()) && std::equal(shape.begin(), shape.end(), sizes.begin()) &&
           contiguous && dtype.is(expected_dtype) && device.equal(lead.device);
  }
};

template <typename... Sizes>
py::object empty(py::handle dtype, const Plain& lead, Sizes... sizes) {
  const std::array<py::object, sizeof...(sizes) + 2> owned{
      py::int_(sizes)..., py::reinterpret_borrow<py::object>(dtype), lead.device};
  std::array<PyObject*, sizeof...(sizes) + 2> arguments;
  std::transform(owned.begin(), owned.end(), arguments.begin(), [](py::handle item) { return item.ptr(); });
  return checked(PyObject_Vectorcall(torch().empty.ptr(), arguments.data(), sizeof...(sizes),
                                     torch().empty_keywords.ptr()));
}

// The distance between the rows of usable [batch, vocab] scores.
inline std::optional<int64_t> row_stride(py::handle tensor, const Plain& scores) {
  if (!scores.leads(2) || scores.sizes[1] > INT32_MAX) return {};
  if (scores.contiguous) return scores.sizes[1];
  const py::tuple strides = call(tensor, torch().stride);
  return strides[1].cast<int64_t>() == 1 ? std::optional(strides[0].cast<int64_t>()) : std::nullopt;
}

// A bias or a beta as the structs hold it: an array with one entry an item, or else a number.
struct PerItem {
  py::handle array;
  double number;
};

inline std::optional<PerItem> per_item(py::handle value, int64_t items, const Plain& lead) {
  if (PyFloat_CheckExact(value.ptr()) || PyLong_CheckExact(value.ptr())) {
    const double number = PyFloat_AsDouble(value.ptr());
    if (PyErr_Occurred()) {  // an int too large for a double
      PyErr_Clear();
      return {};
    }
    if (!(std::abs(number) <= largest_finite(0.0f))) return {};
    return PerItem{Py_None, number};
  }
  const Plain array(value);
  const bool fits =
      array.is({items}, torch().float32, lead) || (items == 1 && array.is({}, torch().float32, lead));
  return fits ? std::optional(PerItem{value, 0.0}) : std::nullopt;
}

// The settings are already checked; `limit` may exceed the vocabulary.
inline py::object select_candidates(py::handle launch, py::handle tensor, int64_t limit, py::handle top_p,
                                    py::handle renormalize) {
  const Torch& t = torch();
  const Plain scores(tensor);
  const auto stride = row_stride(tensor, scores);
  if (!stride) return py::none();
  const int64_t batch = scores.sizes[0], vocab = scores.sizes[1], k = std::min(limit, vocab);
  const py::object ids = empty(t.int64, scores, batch, k), top_scores = empty(t.float32, scores, batch, k),
                   counts = empty(t.int32, scores, batch);
  launch(t.select, py::make_tuple(tensor, scores.dtype_code(), batch, vocab, *stride, k, top_p, renormalize,
                                  ids, top_scores, counts));
  return py::make_tuple(ids, top_scores, counts);
}

inline py::object candidate_margins(py::handle launch, py::handle tensor, py::handle weight_tensor,
                                    py::handle bias_value, py::handle counts) {
  const Torch& t = torch();
  const Plain states(tensor), weight(weight_tensor);
  if (!states.leads(3) || !states.contiguous) return py::none();
  const auto [batch, k, hidden] = states.sizes;
  const int64_t probes = weight.rank == 2 ? weight.sizes[0] : 1;
  const auto bias = per_item(bias_value, probes, states);
  const bool fits =
      bias && probes > 0 &&
      (weight.is({hidden}, t.float32, states) || weight.is({probes, hidden}, t.float32, states)) &&
      (counts.is_none() || Plain(counts).is({batch}, t.int32, states));
  if (!fits) return py::none();
  py::object margins =
      weight.rank == 2 ? empty(t.float32, states, batch, k, probes) : empty(t.float32, states, batch, k);
  launch(t.margins, py::make_tuple(tensor, states.dtype_code(), batch, k, hidden, probes, weight_tensor,
                                   bias->array, bias->number, counts, margins));
  return margins;
}

// The settings are already checked.
inline py::object shift_logits(py::handle launch, py::handle tensor, py::handle ids_tensor,
                               py::handle top_scores, py::handle counts, py::handle values,
                               py::handle beta_value, py::handle normalize, py::handle invert,
                               py::handle mask) {
  const Torch& t = torch();
  const Plain scores(tensor), ids(ids_tensor);
  const auto stride = row_stride(tensor, scores);
  if (!stride) return py::none();
  const int64_t batch = scores.sizes[0], vocab = scores.sizes[1], k = ids.sizes[1];
  const auto beta = per_item(beta_value, batch, scores);
  const bool fits =
      beta && ids.is({batch, k}, t.int64, scores) && Plain(counts).is({batch}, t.int32, scores) &&
      Plain(top_scores).is({batch, k}, t.float32, scores) && Plain(values).is({batch, k}, t.float32, scores);
  if (!fits) return py::none();
  py::object out = empty(scores.dtype, scores, batch, vocab);
  launch(t.shift,
         py::make_tuple(tensor, scores.dtype_code(), batch, vocab, *stride, k, ids_tensor, top_scores, counts,
                        values, beta->array, beta->number, normalize, invert, mask, out));
  return out;
}

inline void bind(py::module_& module) {
  torch();
  module.def("try_select_candidates", select_candidates);
  module.def("try_candidate_margins", candidate_margins);
  module.def("try_shift_logits", shift_logits);
}

}  // namespace steerx::shortcut
