// Repeats what a recorder did to a tape, when the same call comes at the same position again.
// fusedopt/fusion/deferral/steps.py learns the steps, and says what a key must tell apart.
#pragma once
#include <structmember.h>

#include "free_sizes.h"

namespace at::autocast {
ScalarType get_autocast_dtype(DeviceType device_type);  // see `autocasts`
}

namespace fusedopt::tape {

// An attribute in a Python class's `__slots__`, which `__init__` has set.
class Slot {
 public:
  void bind(py::handle cls, const char* name) {
    const py::object member = cls.attr(name);
    TORCH_CHECK(Py_IS_TYPE(member.ptr(), &PyMemberDescr_Type), name, " is no slot");
    offset_ = reinterpret_cast<PyMemberDescrObject*>(member.ptr())->d_member->offset;
  }
  PyObject*& operator()(py::handle owner) const {
    return *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(owner.ptr()) + offset_);
  }
  void set(py::handle owner, py::handle value) const {
    Py_XDECREF(std::exchange((*this)(owner), value.inc_ref().ptr()));
  }

 private:
  Py_ssize_t offset_ = 0;
};

static struct { Slot callers, draws, inputs, is_fused, is_unhooked, leaves, position, read, scratch, tables, written; } of_tape;
static struct { Slot node, shape, shares_memory, value; } of_deferred;
static struct { Slot is_full, programs, steps; } of_position;
static struct { Slot changed, draws, inputs, is_small, leaves, position, reads, result, returned, sizes; } of_step;
// These are never released. The last two are the globals of Python modules.
static py::handle deferred_class, bundle_class, methodcaller, runs_at_once, by_sizes, recording, backend;
static int64_t small_projection;

static py::object hold(py::handle value) { return py::reinterpret_borrow<py::object>(value); }
static bool is_a(py::handle value, py::handle cls) { return py::type::handle_of(value).is(cls); }
static int64_t identity(py::handle value) { return reinterpret_cast<int64_t>(value.ptr()); }
static PyObject* item(py::handle tuple, size_t index) { return PyTuple_GET_ITEM(tuple.ptr(), index); }
static std::span<PyObject* const> items(py::handle tuple) {
  return {PySequence_Fast_ITEMS(tuple.ptr()), static_cast<size_t>(PySequence_Fast_GET_SIZE(tuple.ptr()))};
}

// Null if the dictionary lacks the key.
static PyObject* find(py::handle dict, py::handle key) {
  PyObject* found = PyDict_GetItemWithError(dict.ptr(), key.ptr());
  if (!found && PyErr_Occurred()) throw py::error_already_set();
  return found;
}

static bool succeeded(int status) {
  if (status < 0) throw py::error_already_set();
  return status;
}

// As `current` in fusedopt/fusion/runtime/deferred.py.
static PyObject* current(PyObject* value) {
  const bool computed = is_a(value, deferred_class) && of_deferred.value(value) != Py_None;
  return computed ? of_deferred.value(value) : value;
}

static bool is_tensor(PyObject* value) { return is_a(value, deferred_class) || THPVariable_CheckExact(value); }
static py::object id_of(PyObject* value) { return steal(PyLong_FromVoidPtr(value)); }

// A call's arguments. The last ones are given by keyword, if there are `names`.
struct Arguments {
  std::span<PyObject* const> values;
  PyObject* names = nullptr;

  size_t positional() const { return values.size() - (names ? PyTuple_GET_SIZE(names) : 0); }
};

// Adds a constant by value, or by identity if it cannot change. False for any other object.
static bool describe_constant(PyObject* value, const FreeSizes& free, Key& key) {
  key.push_back(identity(py::type::handle_of(value)));
  if (PyLong_CheckExact(value)) {
    int overflow = 0;
    free.describe(PyLong_AsLongLongAndOverflow(value, &overflow), key);
    return !overflow;
  }
  if (PyFloat_CheckExact(value)) {
    key.push_back(std::bit_cast<int64_t>(PyFloat_AS_DOUBLE(value)));
  } else if (PyTuple_CheckExact(value) || THPSize_Check(value) || PyList_CheckExact(value)) {
    key.push_back(items(value).size());
    for (PyObject* each : items(value)) {
      if ((PyList_CheckExact(value) && !PyLong_CheckExact(each)) || !describe_constant(each, free, key)) return false;
    }
  } else if (PySlice_Check(value)) {
    const auto* slice = reinterpret_cast<PySliceObject*>(value);
    const auto described = [&](PyObject* bound) { return describe_constant(bound, free, key); };
    return described(slice->start) && described(slice->stop) && described(slice->step);
  } else if (THPDevice_Check(value)) {
    key.push_back(std::hash<c10::Device>()(reinterpret_cast<THPDevice*>(value)->device));
  } else {
    key.push_back(identity(value));
    return value == Py_None || value == Py_Ellipsis || PyBool_Check(value) || PyUnicode_CheckExact(value) ||
           THPDtype_Check(value) || PyType_Check(value);
  }
  return true;
}

static Sizes shape_of(py::handle stand_in) { return sizes_of(hold(of_deferred.shape(stand_in))); }
static bool is_small(const Sizes& shape) { return c10::multiply_integers(shape) <= small_projection; }

// Adds all that a recorder can learn of a tensor or of its stand-in, but for the `shape`, which it
// fills in. Strides are no part of that.
static bool describe_tensor(py::handle tape, PyObject* given, Sizes& shape, Key& key) {
  PyObject* value = current(given);
  key.append({identity(py::type::handle_of(given)), identity(py::type::handle_of(value))});
  if (is_a(value, deferred_class)) {
    key.append({identity(of_deferred.node(value)), identity(of_deferred.shares_memory(value))});
    shape = shape_of(value);
    return true;
  }
  if (!THPVariable_CheckExact(value) || !holds_its_values(THPVariable_Unpack(value))) return false;
  const at::Tensor& tensor = THPVariable_Unpack(value);
  const auto entry_in = [&](PyObject* dict) { return PyDict_GET_SIZE(dict) ? find(dict, id_of(value)) : nullptr; };
  PyObject* leaf = entry_in(of_tape.leaves(tape));
  const bool views_parameter = tensor.is_view() && is_a(steal(THPVariable_Wrap(tensor._base())), ParameterClass);
  key.push_back(kind_of(tensor) << 4 | tensor.requires_grad() << 3 | views_parameter << 2 |
                (value == of_tape.scratch(tape)) << 1 | bool(entry_in(of_tape.tables(tape))));
  key.push_back(leaf ? identity(of_deferred.node(leaf)) : 0);
  shape.assign(tensor.sizes().begin(), tensor.sizes().end());
  return true;
}

// Makes a call's key, and finds its `free` sizes. False unless the arguments are tensors and
// constants, with at least one tensor. A `layer` among them is only handed on.
static bool describe_call(py::handle tape, py::handle recorders, const Arguments& given, py::handle layer,
                          FreeSizes& free, Key& key) {
  key.append({identity(recorders), identity(of_tape.is_fused(tape)), PyDict_GET_SIZE(of_tape.tables(tape)) > 0,
              of_tape.scratch(tape) != Py_None, static_cast<int64_t>(given.positional())});
  c10::SmallVector<Sizes, 4> shapes;
  for (PyObject* value : given.values) {
    const auto same = [&](PyObject* other) { return current(other) == current(value); };
    key.push_back(is_tensor(value) ? std::ranges::find_if(given.values, same) - given.values.begin() : -1);
    if (is_tensor(value) && !describe_tensor(tape, value, shapes.emplace_back(), key)) return false;
  }
  if (shapes.empty()) return false;
  free = FreeSizes(std::span<const Sizes>(shapes.data(), shapes.size()));
  for (const Sizes& shape : shapes) {
    key.push_back(shape.size() << 1 | is_small(shape));
    for (int64_t size : shape) free.describe(size, key);
  }
  for (PyObject* value : given.values) {
    if (!is_tensor(value) && value != layer.ptr() && !describe_constant(value, free, key)) return false;
  }
  if (given.names && !describe_constant(given.names, free, key)) return false;
  if (of_tape.position(tape) == Py_None) {  // a position has a mode, and this is all that decides it
    key.append({at::GradMode::is_enabled(), identity(find(backend, NAME(_forced))),
                autocasts(c10::DispatchKey::AutocastCUDA), int64_t(at::autocast::get_autocast_dtype(at::kCUDA)),
                autocasts(c10::DispatchKey::AutocastCPU), int64_t(at::autocast::get_autocast_dtype(at::kCPU))});
  }
  return true;
}

// As `Recording.will_write`, but it notes nothing if it says no, and it may say no needlessly.
static bool will_write(py::handle tape, py::handle layer) {
  const auto storage = [](PyObject* value) -> const void* {
    const bool plain = THPVariable_CheckExact(value) && holds_its_values(THPVariable_Unpack(value));
    return plain ? THPVariable_Unpack(value).storage().data() : nullptr;
  };
  const py::object buffers = steal(PyDict_Values(FIELD(layer, _buffers).ptr()));
  c10::SmallVector<std::pair<py::object, PyObject*>, 3> noted;
  for (PyObject* buffer : items(buffers)) {
    if (buffer == Py_None) continue;
    if (!storage(buffer)) return false;
    for (PyObject* read : items(of_tape.read(tape))) {
      if (!storage(read) || storage(read) == storage(buffer)) return false;
    }
    py::object address = steal(PyLong_FromVoidPtr(THPVariable_Unpack(buffer).data_ptr()));
    const auto same = [&](const auto& earlier) { return earlier.first.equal(address); };
    if (find(of_tape.written(tape), address) || std::ranges::any_of(noted, same)) return false;
    noted.emplace_back(std::move(address), buffer);
  }
  for (const auto& [address, buffer] : noted) succeeded(PyDict_SetItem(of_tape.written(tape), address.ptr(), buffer));
  return true;
}

// Copies what a step has kept, with the present call's free sizes in the place of the step's own.
class Copier {
 public:
  Copier(py::handle step, const FreeSizes& free)
      : learned_(py::tuple(hold(of_step.sizes(step)))), free_(free), resizes_(learned_.values != free.values) {}

  py::object operator()(py::handle kept) const {
    if (is_a(kept, bundle_class)) {
      py::list pieces;
      for (PyObject* piece : items(kept)) pieces.append((*this)(piece));
      return bundle_class(pieces);
    }
    if (is_a(kept, deferred_class)) {
      const py::object copy = steal(Py_TYPE(kept.ptr())->tp_alloc(Py_TYPE(kept.ptr()), 0));
      for (const Slot& slot : {of_deferred.node, of_deferred.shares_memory, of_deferred.value}) slot.set(copy, slot(kept));
      of_deferred.shape.set(copy, (*this)(of_deferred.shape(kept)));
      return copy;
    }
    if (!resizes_) return hold(kept);
    if (!is_a(kept, methodcaller)) return free_.replacing(learned_, kept);
    const py::object parts = steal(PyObject_CallMethodNoArgs(kept.ptr(), NAME(__reduce__).ptr()));
    return steal(PyObject_CallObject(item(parts, 0), (*this)(item(parts, 1)).ptr()));
  }

 private:
  const FreeSizes learned_, &free_;
  const bool resizes_;
};

// Whether the step's result is on the side of `small_projection` that it was learned on.
static bool fits(py::handle step, const FreeSizes& free) {
  if (of_step.is_small(step) == Py_None) return true;
  return is_small(shape_of(Copier(step, free)(of_step.result(step)))) == (of_step.is_small(step) == Py_True);
}

// Null if the step cannot be repeated now, since it depends on where tensors are in memory.
static py::object repeat(py::handle tape, py::handle step, const Arguments& given, py::handle layer, const FreeSizes& free) {
  if (of_step.reads(step) == Py_True && (layer || PyDict_GET_SIZE(of_tape.written(tape)))) return {};
  if (layer && !will_write(tape, layer)) return {};
  const Copier copy_of(step, free);
  const auto argument = [&](PyObject* place) { return given.values[integer(place)]; };
  for (PyObject* leaf : items(of_step.leaves(step))) {
    PyObject* tensor = current(argument(item(leaf, 0)));
    succeeded(PyDict_SetItem(of_tape.leaves(tape), id_of(tensor).ptr(), copy_of(item(leaf, 1)).ptr()));
    if (!THPVariable_Unpack(tensor).requires_grad()) succeeded(PyList_Append(of_tape.read(tape), tensor));
  }
  for (PyObject* input : items(of_step.inputs(step))) {
    succeeded(PyList_Append(of_tape.inputs(tape), PyLong_CheckExact(input) ? current(argument(input)) : copy_of(input).ptr()));
    of_tape.scratch.set(tape, Py_None);
  }
  for (PyObject* change : items(of_step.changed(step))) {
    of_deferred.node.set(argument(item(change, 0)), item(change, 1));
    of_deferred.shares_memory.set(argument(item(change, 0)), item(change, 2));
  }
  of_tape.draws.set(tape, of_step.draws(step));
  of_tape.position.set(tape, of_step.position(step));
  PyObject* returned = of_step.returned(step);
  return returned == Py_None ? copy_of(of_step.result(step)) : hold(argument(returned));
}

}  // namespace fusedopt::tape
