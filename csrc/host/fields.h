// Reading Python objects from the host modules.
#pragma once
#include <torch/csrc/utils/pybind.h>

// A name that is interned once. A new string each time is slow, and stays in Python's cache of
// attributes.
#define NAME(name)                                                        \
  [] {                                                                    \
    static const py::handle interned = PyUnicode_InternFromString(#name); \
    return interned;                                                      \
  }()
#define FIELD(owner, name) py::object(py::handle(owner).attr(NAME(name)))

inline int64_t integer(py::handle number) {
  const int64_t value = PyLong_AsLongLong(number.ptr());
  if (value == -1 && PyErr_Occurred()) throw py::error_already_set();
  return value;
}
