// The commonest cases of the methods in fusedopt/fusion/deferral/tape.py: a call that the tape has
// recorded before, a plain module and a plain function. Every other case goes to those methods.
#pragma once
#include "compute.h"

namespace fusedopt::tape {

// From Python, and never released. See `_tape_class` there.
static py::handle slow_tape, functions, methods, callees, variants, hooked, module_call, no_global_hooks, learn;
static py::handle module_getattr, member_tables, hook_tables, absent_names, edited_forward, tape_keyword;
static py::handle step_class, module_class, data_classes, inert_classes, scalar_classes, unpacked_classes;
static py::handle metadata, length, is_plain_for_class, plain_names;
using Objects = c10::SmallVector<PyObject*, 12>;

static bool contains(py::handle set, py::handle key) { return succeeded(PySet_Contains(set.ptr(), key.ptr())); }
static bool is_one_of(PyObject* value, py::handle classes) { return contains(classes, py::type::handle_of(value)); }
static bool is_data(PyObject* value) { return is_one_of(value, data_classes); }

// Calls a function with `first` before the arguments.
static py::object call_with(py::handle function, Objects first, const Arguments& given) {
  const size_t positional = first.size() + given.positional();
  first.append(given.values.begin(), given.values.end());
  return steal(PyObject_Vectorcall(function.ptr(), first.data(), positional, given.names));
}

// `function` may be the name of a tensor's method.
static py::object call_on_tensors(py::handle function, const Arguments& given) {
  Objects real;
  for (PyObject* value : given.values) real.push_back(current(value));
  const auto call = PyUnicode_CheckExact(function.ptr()) ? PyObject_VectorcallMethod : PyObject_Vectorcall;
  return steal(call(function.ptr(), real.data(), given.positional(), given.names));
}

// What the recorders give, or null if Python must ask them. A `layer` is a norm with statistics.
static py::object record(py::handle tape, py::handle recorders, py::handle function, const Arguments& given,
                         py::handle layer = {}) {
  PyObject* position = of_tape.position(tape);
  if (position != Py_None && of_position.is_full(position) == Py_True) return {};
  Key described;
  FreeSizes free;
  if (!describe_call(tape, recorders, given, layer, free, described)) return {};
  const py::object steps = hold(position == Py_None ? find(recording, NAME(_ROOTS)) : of_position.steps(position));
  py::object key = steal(bytes_of(described)), step = hold(find(steps, key));
  if (step && (step.is(by_sizes) || (is_a(step, step_class) && !fits(step, free)))) {
    described.append(free.values.begin(), free.values.end());
    free = FreeSizes();
    key = steal(bytes_of(described)), step = hold(find(steps, key));
  }
  if (!step || step.ptr() == Py_Ellipsis) {
    const py::tuple sizes = tuple_of(free.values);
    const Objects first{tape.ptr(), steps.ptr(), key.ptr(), sizes.ptr(), recorders.ptr(), function.ptr()};
    const py::object result = call_with(learn, first, given);
    return result.ptr() == Py_NotImplemented ? py::object() : result;
  }
  if (step.is_none()) return {};
  if (of_step.result(step) != runs_at_once.ptr()) return repeat(tape, step, given, layer, free);
  if (PyDict_GET_SIZE(of_tape.written(tape))) return {};
  of_tape.scratch.set(tape, Py_None);
  return call_on_tensors(function, given);
}

static py::object call_unknown(py::handle tape, py::handle live, py::handle function, const Arguments& given) {
  if (std::ranges::any_of(given.values, [](PyObject* value) { return is_a(value, bundle_class); })) return {};
  if (overwrites(tape, live)) return {};
  compute(tape, live, given.values);
  return call_on_tensors(function, given);
}

static bool has(py::handle owner, py::handle name, py::handle value) {
  return steal(PyObject_GetAttr(owner.ptr(), name.ptr())).is(value);
}

// The fields of `following.Callee` and of `stock.Shortcut`.
enum { kForward, kBase, kOriginal, kCode, kShortcut, kVariants };
enum { kRecorders, kStock, kParameters, kSettings, kTakesLayer };

// Whether `following.callee_of` would surely give this callee.
static bool is_current(py::handle callee, py::handle cls, py::handle state) {
  for (PyObject* name : items(hook_tables)) {
    PyObject* table = find(state, name);
    if (!table || succeeded(PyObject_IsTrue(table))) return false;
  }
  for (PyObject* name : items(absent_names)) {
    if (find(state, name)) return false;
  }
  return !PyDict_GET_SIZE(hooked.ptr()) && has(cls, NAME(__call__), module_call) &&
         has(cls, NAME(forward), item(callee, kForward)) && has(item(callee, kBase), NAME(forward), item(callee, kOriginal)) &&
         has(item(callee, kOriginal), NAME(__code__), item(callee, kCode));
}

// As `Shortcut.arguments`, and then `record`.
static py::object take_shortcut(py::handle tape, py::handle shortcut, py::handle layer, py::handle state, PyObject* x) {
  for (PyObject* stock : items(item(shortcut, kStock))) {
    if (find(state, item(stock, 1)) || !has(item(stock, 0), item(stock, 1), item(stock, 2))) return {};
  }
  PyObject* parameters = find(state, NAME(_parameters));
  if (!parameters || !PyDict_Check(parameters)) return {};
  Objects values{x};
  for (PyObject* name : items(item(shortcut, kParameters))) values.push_back(find(parameters, name));
  for (PyObject* name : items(item(shortcut, kSettings))) values.push_back(find(state, name));
  if (std::ranges::count(values, nullptr)) return {};
  const bool takes_layer = item(shortcut, kTakesLayer) == Py_True;
  if (takes_layer) values.push_back(layer.ptr());
  return record(tape, item(shortcut, kRecorders), Py_None, {values}, takes_layer ? layer : py::handle());
}

// Sets one of the tape's slots for as long as it lives.
class Setting {
 public:
  Setting(py::handle tape, const Slot& slot, py::handle value) : tape_(tape), slot_(slot), before_(hold(slot(tape))) {
    slot.set(tape, value);
  }
  ~Setting() { slot_.set(tape_, before_); }

 private:
  py::handle tape_;
  const Slot& slot_;
  py::object before_;
};

static py::object follow(py::handle tape, py::handle live, py::handle variant, Objects first, const Arguments& given) {
  const Setting callers(tape, of_tape.callers, steal(PyTuple_Pack(2, live.ptr(), of_tape.callers(tape))));
  const py::object names = given.names ? steal(PySequence_Concat(given.names, tape_keyword.ptr())) : hold(tape_keyword);
  Objects values(given.values.begin(), given.values.end());
  values.push_back(tape.ptr());
  return call_with(FIELD(variant, decorated), std::move(first), {values, names.ptr()});
}

static py::object call_module(py::handle tape, py::handle live, py::handle module, const Arguments& given) {
  const py::handle cls = py::type::handle_of(module);
  const py::object callee = hold(find(callees, cls));
  if (!callee) return {};
  if (of_tape.is_unhooked(tape) != Py_True) {
    of_tape.is_unhooked.set(tape, steal(PyObject_CallNoArgs(no_global_hooks.ptr())));
  }
  const py::object state = steal(PyObject_GenericGetDict(module.ptr(), nullptr));
  if (of_tape.is_unhooked(tape) != Py_True || !is_current(callee, cls, state)) return {};
  PyObject* edited = find(state, edited_forward);
  const bool is_fused = edited && edited != Py_None;
  const Setting fused(tape, of_tape.is_fused, is_fused ? Py_True : Py_False);
  if (PyObject* shortcut = item(callee, kShortcut); shortcut != Py_None) {
    const bool usual = given.values.size() == 1 && !given.names;
    return usual ? take_shortcut(tape, shortcut, module, state, given.values[0]) : py::object();
  }
  py::object variant = hold(find(item(callee, kVariants), is_fused ? FIELD(edited, function) : py::none()));
  if (!variant || variant.is_none() || FIELD(variant, checkpoints).ptr() != Py_False) {
    variant = FIELD(callee, variant)(module, py::handle(is_fused ? edited : Py_None));
  }
  return variant.is_none() ? call_unknown(tape, live, module, given) : follow(tape, live, variant, {module.ptr()}, given);
}

// A Python function, if `following.variant_for` has its answer ready.
static py::object call_function(py::handle tape, py::handle live, py::handle function, const Arguments& given) {
  const py::object known = hold(find(variants, function));
  if (!known || !has(function, NAME(__code__), item(known, 0)) || !has(function, NAME(__defaults__), item(known, 1))) return {};
  if (item(known, 2) == Py_None) return call_unknown(tape, live, function, given);
  const bool has_tensor = std::ranges::any_of(given.values, is_tensor);
  return has_tensor ? follow(tape, live, item(known, 2), {}, given) : py::object();
}

// Each of these takes `live` and at least `kLeast` further arguments, and gives null for Python's case.
struct CallMethod {
  static constexpr size_t kLeast = 1;
  static py::handle name() { return NAME(call); }
  static py::object run(py::handle tape, py::handle live, const Arguments& given) {
    PyObject* function = given.values[0];
    const Arguments rest{given.values.subspan(1), given.names};
    if (function == length.ptr() && rest.values.size() == 1 && (is_data(rest.values[0]) || is_a(rest.values[0], bundle_class))) {
      return call_with(function, {}, rest);
    }
    if (PyMethod_Check(function)) {
      PyObject* owner = PyMethod_GET_SELF(function);
      const bool is_known = is_tensor(owner) || is_data(owner) || py::isinstance(owner, module_class);
      return is_known ? py::object() : call_unknown(tape, live, function, rest);
    }
    if (!PyCFunction_CheckExact(function) && !PyFunction_Check(function)) return call_module(tape, live, function, rest);
    if (PyObject* recorders = find(functions, function)) return record(tape, recorders, function, rest);
    if (PyFunction_Check(function)) return call_function(tape, live, function, rest);
    PyObject* owner = PyCFunction_GET_SELF(function);
    return !owner || PyModule_Check(owner) ? call_unknown(tape, live, function, rest) : py::object();
  }
};

struct MethodMethod {
  static constexpr size_t kLeast = 2;
  static py::handle name() { return NAME(method); }
  static py::object run(py::handle tape, py::handle /*live*/, const Arguments& given) {
    PyObject* recorders = is_tensor(given.values[0]) ? find(methods, given.values[1]) : nullptr;
    if (!recorders) return {};
    Objects values{current(given.values[0])};
    values.append(given.values.begin() + 2, given.values.end());
    return record(tape, recorders, given.values[1], {values, given.names});
  }
};

struct BinaryMethod {
  static constexpr size_t kLeast = 3;
  static py::handle name() { return NAME(binary); }
  static py::object run(py::handle tape, py::handle /*live*/, const Arguments& given) {
    const Arguments operands{given.values.subspan(1)};
    if (std::ranges::all_of(operands.values, is_data) && !PyUnicode_CheckExact(operands.values[0])) {
      return call_with(given.values[0], {}, operands);
    }
    PyObject* recorders = find(functions, given.values[0]);
    return recorders ? record(tape, recorders, given.values[0], operands) : py::object();
  }
};

struct ComputeMethod {
  static constexpr size_t kLeast = 0;
  static py::handle name() { return NAME(compute); }
  static py::object run(py::handle tape, py::handle live, const Arguments& given) {
    if (overwrites(tape, live)) return {};
    compute(tape, live, given.values);
    return py::none();
  }
};

// An attribute that is surely read without running Python code, or null. A module's member is found
// without the `AttributeError` that leads to `Module.__getattr__`.
static py::object plain_attribute(PyObject* owner, PyObject* name) {
  PyTypeObject* cls = Py_TYPE(owner);
  const auto in_class = [&](py::handle wanted) { return _PyType_Lookup(cls, wanted.ptr()); };
  if (in_class(NAME(__getattribute__)) != _PyType_Lookup(&PyBaseObject_Type, NAME(__getattribute__).ptr())) return {};
  if (PyObject* shared = in_class(name)) {
    const bool is_stored = PyFunction_Check(shared) || !Py_TYPE(shared)->tp_descr_get;
    return is_stored && !THPVariable_Check(owner) ? steal(PyObject_GenericGetAttr(owner, name)) : py::object();
  }
  if (in_class(NAME(__getattr__)) != module_getattr.ptr()) return {};
  const py::object state = steal(PyObject_GenericGetDict(owner, nullptr));
  if (PyObject* own = find(state, name)) return hold(own);
  for (PyObject* table_name : items(member_tables)) {
    PyObject* table = find(state, table_name);
    if (!table || !(PyDict_CheckExact(table) || PyODict_CheckExact(table))) break;
    if (PyObject* found = find(table, name)) return hold(found);
  }
  return {};
}

// `hidden_code.is_plain_for_class`, remembered by the number that Python gives each state of a class.
static bool is_plain(PyObject* owner, PyObject* name) {
  constexpr Py_ssize_t kMostNames = 4096;  // a class that is changed on every call would add to them
  const unsigned version = Py_TYPE(owner)->tp_version_tag;
  if (!version) return false;
  const py::tuple key = py::make_tuple(version, py::handle(name));
  if (PyObject* known = find(plain_names, key)) return known == Py_True;
  const py::object answer = is_plain_for_class(py::handle(owner), py::handle(name));
  if (PyDict_GET_SIZE(plain_names.ptr()) >= kMostNames) PyDict_Clear(plain_names.ptr());
  plain_names[key] = answer;
  return answer.ptr() == Py_True;
}

struct AttributeMethod {
  static constexpr size_t kLeast = 2;
  static py::handle name() { return NAME(attribute); }
  static py::object run(py::handle tape, py::handle /*live*/, const Arguments& given) {
    PyObject *owner = given.values[0], *name = given.values[1];
    if (is_tensor(owner)) return contains(metadata, name) ? steal(PyObject_GetAttr(current(owner), name)) : py::object();
    if (is_a(owner, bundle_class)) return {};
    if (py::object found = plain_attribute(owner, name)) return found;
    if (!is_plain(owner, name)) {
      if (of_tape.position(tape) != Py_None) return {};
      of_tape.is_unhooked.set(tape, Py_False);
    }
    return steal(PyObject_GetAttr(owner, name));
  }
};

struct ReceiverMethod {
  static constexpr size_t kLeast = 2;
  static py::handle name() { return NAME(receiver); }
  static py::object run(py::handle /*tape*/, py::handle /*live*/, const Arguments& given) {
    return is_tensor(given.values[0]) ? hold(given.values[0]) : py::object();
  }
};

struct ItemMethod {
  static constexpr size_t kLeast = 2;
  static py::handle name() { return NAME(item); }
  static py::object run(py::handle /*tape*/, py::handle /*live*/, const Arguments& given) {
    PyObject* owner = given.values[0];
    const bool is_direct = is_data(owner) || (is_a(owner, bundle_class) && PyLong_CheckExact(given.values[1]));
    return is_direct ? steal(PyObject_GetItem(owner, given.values[1])) : py::object();
  }
};

// A method that gives a value of these classes back as it is.
template <const py::handle& classes>
struct Passing {
  static constexpr size_t kLeast = 1;
  static py::object run(py::handle /*tape*/, py::handle /*live*/, const Arguments& given) {
    return is_one_of(given.values[0], classes) ? hold(given.values[0]) : py::object();
  }
};

struct ValueMethod : Passing<inert_classes> {
  static py::handle name() { return NAME(value); }
};

struct InspectedMethod : Passing<scalar_classes> {
  static py::handle name() { return NAME(inspected); }
};

struct ItemsMethod : Passing<unpacked_classes> {
  static py::handle name() { return NAME(items); }
};

struct ReleaseMethod {
  static constexpr size_t kLeast = 1;
  static py::handle name() { return NAME(release); }
  static py::object run(py::handle /*tape*/, py::handle /*live*/, const Arguments& given) {
    const auto is_stand_in = [](PyObject* value) { return is_a(value, deferred_class) || is_a(value, bundle_class); };
    const py::object named = given.values.size() > 1 ? steal(PyDict_Values(given.values[1])) : py::tuple();
    const bool has_one = std::ranges::any_of(items(given.values[0]), is_stand_in) || std::ranges::any_of(items(named), is_stand_in);
    return has_one ? py::object() : py::none();
  }
};

template <typename Method>
static PyObject* entry(PyObject* tape, PyObject* const* values, Py_ssize_t positional, PyObject* names) {
  HANDLE_TH_ERRORS
  if (names && !PyTuple_GET_SIZE(names)) names = nullptr;
  const Arguments all{{values, static_cast<size_t>(positional + (names ? PyTuple_GET_SIZE(names) : 0))}, names};
  py::object result;
  if (all.positional() > Method::kLeast) result = Method::run(tape, values[0], {all.values.subspan(1), names});
  if (!result) result = call_with(slow_tape.attr(Method::name()), {tape}, all);
  return result.release().ptr();
  END_HANDLE_TH_ERRORS
}

template <auto function>
static void install(py::handle cls, const char* name) {
  static PyMethodDef method = {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function)),
                               METH_FASTCALL | METH_KEYWORDS, nullptr};
  py::setattr(cls, name, steal(PyDescr_NewMethod(reinterpret_cast<PyTypeObject*>(cls.ptr()), &method)));
}

// Gives these methods to a subclass of `Tape`. `given` has the Python objects that they use.
static void quicken(py::handle cls, const py::kwargs& given) {
  const auto keep = [&](const char* name) { return py::object(given[name]).release(); };
#define KEEP(name) name = keep(#name)
  KEEP(deferred_class), KEEP(bundle_class), KEEP(runs_at_once), KEEP(recording), KEEP(backend), KEEP(slow_tape);
  KEEP(functions), KEEP(methods), KEEP(callees), KEEP(variants), KEEP(hooked), KEEP(module_call), KEEP(no_global_hooks), KEEP(learn);
  KEEP(module_getattr), KEEP(member_tables), KEEP(metadata), KEEP(data_classes), KEEP(inert_classes), KEEP(scalar_classes);
  KEEP(step_class), KEEP(module_class), KEEP(unpacked_classes), KEEP(methodcaller), KEEP(by_sizes);
  KEEP(length), KEEP(is_plain_for_class), KEEP(plain_names);
  small_projection = integer(given["small_projection"]);
  KEEP(hook_tables), KEEP(absent_names), KEEP(edited_forward), KEEP(tape_keyword);
#define BIND(slots, cls, name) slots.name.bind(cls, #name)
#define TAPE(name) BIND(of_tape, cls, name)
  TAPE(callers), TAPE(draws), TAPE(inputs), TAPE(is_fused), TAPE(is_unhooked), TAPE(leaves), TAPE(position);
  TAPE(read), TAPE(scratch), TAPE(tables), TAPE(written);
#define DEFERRED(name) BIND(of_deferred, deferred_class, name)
  DEFERRED(node), DEFERRED(shape), DEFERRED(shares_memory), DEFERRED(value);
#define POSITION(name) BIND(of_position, given["position_class"], name)
  POSITION(is_full), POSITION(programs), POSITION(steps);
#define STEP(name) BIND(of_step, step_class, name)
  STEP(changed), STEP(draws), STEP(inputs), STEP(leaves), STEP(position), STEP(reads), STEP(result), STEP(returned);
  STEP(is_small), STEP(sizes);
  install<entry<CallMethod>>(cls, "call"), install<entry<MethodMethod>>(cls, "method");
  install<entry<BinaryMethod>>(cls, "binary"), install<entry<ComputeMethod>>(cls, "compute");
  install<entry<AttributeMethod>>(cls, "attribute"), install<entry<ReceiverMethod>>(cls, "receiver");
  install<entry<ValueMethod>>(cls, "value"), install<entry<InspectedMethod>>(cls, "inspected");
  install<entry<ItemsMethod>>(cls, "items"), install<entry<ItemMethod>>(cls, "item");
  install<entry<ReleaseMethod>>(cls, "release");
}

}  // namespace fusedopt::tape
