// The sizes that a step's key leaves open, so that a new batch size or length finds the same step.
// fusedopt/fusion/deferral/free_sizes.py says which steps that is right for.
#pragma once
#include <torch/csrc/Size.h>

#include <algorithm>
#include <span>

#include "layouts.h"

namespace fusedopt::tape {

class FreeSizes {
 public:
  FreeSizes() = default;
  explicit FreeSizes(const py::tuple& given) : values(sizes_of(given)) {}

  // A size is free unless it is small, or some tensor's last one, which is usually a width.
  explicit FreeSizes(std::span<const Sizes> shapes) {
    for (const Sizes& shape : shapes) {
      for (int64_t size : shape) {
        const auto ends_in_it = [&](const Sizes& other) { return !other.empty() && other.back() == size; };
        const bool is_large = size > std::max(kMostFixed, std::ssize(shape));
        if (is_large && place_of(size) < 0 && std::ranges::none_of(shapes, ends_in_it)) values.push_back(size);
      }
    }
  }

  // Adds a free size by its place among them, and any other integer by its value. So a key still
  // tells which of a call's integers are equal.
  void describe(int64_t number, Key& key) const {
    const int64_t place = place_of(number);
    key.append({place, place < 0 ? number : 0});
  }

  // An integer or a shape, with these free sizes in the place of the `earlier` ones. Tuples may
  // hold more of them. Any other object is given back as it is.
  py::object replacing(const FreeSizes& earlier, py::handle value) const {
    if (PyTuple_CheckExact(value.ptr()) || THPSize_Check(value.ptr())) {
      const py::tuple copy(PyTuple_GET_SIZE(value.ptr()));
      for (size_t i = 0; i < copy.size(); ++i) {
        PyTuple_SET_ITEM(copy.ptr(), i, replacing(earlier, PyTuple_GET_ITEM(value.ptr(), i)).release().ptr());
      }
      return steal(PyObject_CallOneArg(py::type::handle_of(value).ptr(), copy.ptr()));
    }
    const int64_t place = PyLong_CheckExact(value.ptr()) ? earlier.place_of(integer(value)) : -1;
    return place < 0 ? py::reinterpret_borrow<py::object>(value) : steal(PyLong_FromLongLong(values[place]));
  }

  Sizes values;

 private:
  // Up to here, a size is too often equal to a count of heads or of chunks by chance. It must at
  // least differ from 0, from 1 and from the number of any dimension.
  static constexpr std::ptrdiff_t kMostFixed = 16;

  int64_t place_of(int64_t number) const {
    const auto found = std::ranges::find(values, number);
    return found == values.end() ? -1 : found - values.begin();
  }
};

}  // namespace fusedopt::tape
