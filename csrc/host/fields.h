// Reading Python objects from the host modules.
#pragma once
#include <torch/csrc/utils/pybind.h>

// An attribute by a name that is interned once. A new string each time is slow, and stays in
// Python's cache of attributes.
#define FIELD(owner, name)                                                \
  [](py::handle from) -> py::object {                                     \
    static const py::handle interned = PyUnicode_InternFromString(#name); \
    return from.attr(interned);                                           \
  }(owner)

inline int64_t integer(py::handle number) {
  const int64_t value = PyLong_AsLongLong(number.ptr());
  if (value == -1 && PyErr_Occurred()) throw py::error_already_set();
  return value;
}
