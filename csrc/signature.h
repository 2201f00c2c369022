// A call's arguments as a dictionary key, for steerx/ops/library.py. It is here only because Python would
// take longer to build the key than a small kernel takes to run. It judges nothing: the checks are in Python.
#pragma once

#include <pybind11/pybind11.h>

#include <string>

namespace steerx {

namespace py = pybind11;

class Signature {
 public:
  // Equal for two calls if they differ in nothing but the contents of their tensors. None if an argument is
  // anything but None, a number, a string or a dense tensor on the CPU or a GPU whose memory holds its
  // values.
  static py::object of(const py::tuple& arguments) {
    Signature signature;
    for (const py::handle argument : arguments) {
      if (!signature.add(argument)) return py::none();
    }
    return py::bytes(signature.bytes_);
  }

  // Looked up once, on import, and never released.
  struct Torch {
    static py::handle intern(const char* text) { return PyUnicode_InternFromString(text); }
    static py::handle find(const char* module, const char* name) {
      return py::object(py::module_::import(module).attr(name)).release();
    }

    py::handle tensor = find("torch", "Tensor"), parameter = find("torch.nn", "Parameter"),
               strided = find("torch", "strided");
    py::handle shape = intern("shape"), dtype = intern("dtype"), layout = intern("layout"),
               is_neg = intern("is_neg"), is_cpu = intern("is_cpu"), is_cuda = intern("is_cuda"),
               get_device = intern("get_device"), is_contiguous = intern("is_contiguous"),
               stride = intern("stride");
  };

  static const Torch& torch() {
    static const Torch objects;
    return objects;
  }

 private:
  Signature() { bytes_.reserve(512); }

  static py::object call(py::handle object, py::handle method) {
    PyObject* result = PyObject_CallMethodNoArgs(object.ptr(), method.ptr());
    if (!result) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(result);
  }

  static bool is_true(py::handle value) { return value.ptr() == Py_True; }

  template <typename T>
  bool append(T value) {
    bytes_.append(reinterpret_cast<const char*>(&value), sizeof value);
    return true;
  }

  bool append_sizes(py::handle sizes) {
    const Py_ssize_t count = PyTuple_GET_SIZE(sizes.ptr());
    append(count);
    for (Py_ssize_t i = 0; i < count; ++i) append(PyLong_AsLongLong(PyTuple_GET_ITEM(sizes.ptr(), i)));
    return true;
  }

  bool add(py::handle value) {
    PyObject* const object = value.ptr();
    const py::handle type = py::type::handle_of(value);
    append(type.ptr());
    if (type.is(torch().tensor) || type.is(torch().parameter)) return add_tensor(value);
    if (value.is_none() || PyBool_Check(object)) return append(object);
    if (PyFloat_CheckExact(object)) return append(PyFloat_AS_DOUBLE(object));
    if (PyLong_CheckExact(object)) {
      int overflow;
      return append(PyLong_AsLongLongAndOverflow(object, &overflow)) && !overflow;
    }
    if (!PyUnicode_CheckExact(object) || !PyUnicode_IS_ASCII(object)) return false;
    append(PyUnicode_GET_LENGTH(object));
    bytes_.append(static_cast<const char*>(PyUnicode_DATA(object)), PyUnicode_GET_LENGTH(object));
    return true;
  }

  bool add_tensor(py::handle tensor) {
    const Torch& t = torch();
    if (!py::getattr(tensor, t.layout).is(t.strided) || is_true(call(tensor, t.is_neg))) return false;
    const auto shape = py::reinterpret_steal<py::object>(PyObject_GetAttr(tensor.ptr(), t.shape.ptr()));
    if (!shape) {  // a nested tensor
      PyErr_Clear();
      return false;
    }
    const bool on_cpu = is_true(py::getattr(tensor, t.is_cpu));
    if (!on_cpu && !is_true(py::getattr(tensor, t.is_cuda))) return false;
    append(on_cpu ? -1 : PyLong_AsLong(call(tensor, t.get_device).ptr()));
    append(py::getattr(tensor, t.dtype).ptr());  // each dtype is one object, for the life of the process
    append_sizes(shape);
    return append_sizes(is_true(call(tensor, t.is_contiguous)) ? py::object(py::tuple())
                                                               : call(tensor, t.stride));
  }

  std::string bytes_;
};

}  // namespace steerx
