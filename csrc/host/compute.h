// `Recording.compute` of fusedopt/fusion/deferral/recording.py.
#pragma once
#include "steps.h"

namespace fusedopt::tape {

// The stand-ins that need a tensor, in order, each with whether other code may see it.
class Wanted {
 public:
  void collect(std::span<PyObject* const> values) {
    for (PyObject* value : values) {
      if (is_pending(value)) {
        is_exposed(value) = true;
      } else if (is_a(value, bundle_class)) {
        collect(items(value));
      }
    }
  }

  void collect_live(py::handle tape, py::handle live) {
    const auto values = items(live), usages = items(values.back());
    for (size_t i = 0; i < usages.size(); ++i) {
      if (!is_pending(values[i])) {
        collect(values.subspan(i, 1));
      } else if (bool& exposed = is_exposed(values[i]); !exposed) {
        const auto is_private = [&] {
          const py::handle owner = values[values.size() - 2];
          return succeeded(PyObject_IsTrue(FIELD(tape, is_private)(owner, py::handle(usages[i])).ptr()));
        };
        exposed = !PyTuple_CheckExact(usages[i]) || (succeeded(PyObject_IsTrue(usages[i])) && !is_private());
      }
    }
  }

  py::tuple key() const {
    py::tuple key(2 * entries.size());
    for (size_t i = 0; i < entries.size(); ++i) {
      PyTuple_SET_ITEM(key.ptr(), 2 * i, Py_NewRef(of_deferred.node(entries[i].first)));
      PyTuple_SET_ITEM(key.ptr(), 2 * i + 1, PyBool_FromLong(entries[i].second));
    }
    return key;
  }

  c10::SmallVector<std::pair<PyObject*, bool>, 8> entries;

 private:
  static bool is_pending(PyObject* value) { return is_a(current(value), deferred_class); }

  bool& is_exposed(PyObject* value) {
    for (auto& [known, exposed] : entries) {
      if (known == value) return exposed;
    }
    return entries.emplace_back(value, false).second;
  }
};

// Whether `Recording.overwritten` would find anything. Python handles that case.
static bool overwrites(py::handle tape, py::handle live) {
  for (PyObject* callers = of_tape.callers(tape);; live = item(callers, 0), callers = item(callers, 1)) {
    const auto values = items(live), usages = items(values.back());
    for (size_t i = 0; i < usages.size(); ++i) {
      if (usages[i] == Py_Ellipsis && is_tensor(values[i])) return true;
    }
    if (callers == Py_None) return false;
  }
}

static void compute(py::handle tape, py::handle live, std::span<PyObject* const> exposed) {
  of_tape.is_unhooked.set(tape, Py_False);
  if (PyDict_GET_SIZE(of_tape.tables(tape))) {
    PyDict_Clear(of_tape.tables(tape));
    of_tape.scratch.set(tape, Py_None);
  }
  const py::object position = hold(of_tape.position(tape));
  if (position.is_none()) return;
  Wanted wanted;
  wanted.collect(exposed);
  wanted.collect_live(tape, live);
  for (PyObject* callers = of_tape.callers(tape); callers != Py_None; callers = item(callers, 1)) {
    wanted.collect_live(tape, item(callers, 0));
  }
  const py::tuple key = wanted.key();
  py::object program = hold(find(of_position.programs(position), key));
  if (!program) program = FIELD(position, program)(key);
  const py::object values = hold(of_tape.inputs(tape));
  of_tape.position.set(tape, Py_None), of_tape.inputs.set(tape, py::list()), of_tape.draws.set(tape, Py_False);
  PyDict_Clear(of_tape.leaves(tape)), PyDict_Clear(of_tape.written(tape));
  succeeded(PyList_SetSlice(of_tape.read(tape), 0, PY_SSIZE_T_MAX, nullptr));
  const py::object tensors = steal(PyObject_CallMethodOneArg(program.ptr(), NAME(run).ptr(), values.ptr()));
  TORCH_INTERNAL_ASSERT(items(tensors).size() == wanted.entries.size());
  for (size_t i = 0; i < wanted.entries.size(); ++i) of_deferred.value.set(wanted.entries[i].first, items(tensors)[i]);
}

}  // namespace fusedopt::tape
