// The per-step walk over an optimizer's parameters. fusedopt/engine/change_detection.py says what it is for,
// and does the same on machines with no compiler. The step's launches and zero_grad are here too, to spare a second build.
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "fields.h"

namespace {

constexpr int64_t UNPLANNED = -2;
using Description = std::vector<int64_t>;

// A walk hands each word of a description to one of these two: the first time, and then in each step.
struct Recorder {
  static constexpr bool records = true;
  Description& words;
  void add(int64_t word) { words.push_back(word); }
};

struct Comparer {
  static constexpr bool records = false;
  const int64_t *next, *end;
  int64_t differences = 0;
  void add(int64_t word) { differences |= next == end ? 1 : *next++ ^ word; }
  bool found_same() const { return !differences && next == end; }
};

// Calls a function with the address of each cache line of an object.
template <class Function>
void for_each_line(const void* object, size_t bytes, Function function) {
  const uintptr_t start = reinterpret_cast<uintptr_t>(object);
  if (object)
    for (uintptr_t line = start & -64; line < start + bytes; line += 64) function(line);
}

void prefetch_line(uintptr_t line) {
  __builtin_prefetch(reinterpret_cast<const void*>(line));
  asm volatile("");  // or GCC finds that a function which only prefetches has no effect, and drops its calls
}

// Training pushes the objects that describe a tensor out of the caches, so the walk waits mostly for memory. It
// prefetches them from where they were when the plan was made. A prefetch of freed memory is harmless.
class Trail {
 public:
  void add(const void* object, size_t bytes) {
    for_each_line(object, bytes, [&](uintptr_t line) { lines_.push_back(line); });
  }

  void end_parameter() { ends_.push_back(lines_.size()); }

  void prefetch(size_t ordinal) const {
    if (ordinal + 1 < ends_.size())
      for (size_t i = ends_[ordinal], end = ends_[ordinal + 1]; i < end; ++i) prefetch_line(lines_[i]);
  }

 private:
  std::vector<uintptr_t> lines_;
  std::vector<size_t> ends_{0};
};

// How many parameters a prefetch runs ahead. One takes about 200 ns on an AMD EPYC, so this covers a trip to memory.
constexpr size_t LEAD = 3;
// The bytes that the walk reads at the start of a small dict's keys, a StorageImpl and an AutogradMeta.
constexpr size_t KEYS_BYTES = 104, STORAGE_BYTES = 64, META_BYTES = 136;

class Walk {
 public:
  Walk(py::object watched, py::handle groups, py::handle state)
      : watched_(watched),
        unwrap_(FIELD(watched, unwrap)),
        switches_(FIELD(watched, switches).cast<std::vector<py::object>>()),
        state_keys_(FIELD(watched, state_keys).cast<std::vector<py::object>>()),
        places_(FIELD(watched, places).cast<std::vector<int64_t>>()),
        argument_buffer_(reinterpret_cast<int64_t*>(FIELD(FIELD(FIELD(watched, argument_buffer), ctypes), data).cast<uintptr_t>())) {
    for (py::handle hyperparameter : FIELD(watched, hyperparameters))
      hyperparameters_.push_back({FIELD(hyperparameter, key), FIELD(hyperparameter, item).cast<std::optional<int>>()});
    Recorder recorder{expected_};
    visit(groups, state, recorder);
    expected_switches_ = std::move(found_switches_);
    // A gradient that is missing now must, when it comes, be laid out like its parameter.
    Recorder layouts{grad_layouts_};
    for (size_t i = 0; i < params_.size(); ++i) {
      if (planned(i)) describe(grad(i).defined() ? grad(i) : THPVariable_Unpack(params_[i].ptr()), layouts);
      grad_starts_.push_back(grad_layouts_.size());
    }
    release();
  }

  std::optional<std::vector<size_t>> read(py::handle groups, py::handle state, py::handle /* live */) {
    Comparer comparer{expected_.data(), expected_.data() + expected_.size()};
    unplanned_.clear(), written_.clear();
    idle = false, grads_fit_ = true;
    visit(groups, state, comparer);
    if (!comparer.found_same() || params_.size() != places_.size()) return {};
    for (size_t i = params_.size() - std::min(params_.size(), LEAD); i < params_.size(); ++i) read_gradient(i);
    if (!grads_fit_) return {};
    for (size_t i = 0; i < found_switches_.size(); ++i)
      if (!found_switches_[i].is(expected_switches_[i]) && !found_switches_[i].equal(expected_switches_[i])) return {};
    for (size_t i : written_) THPVariable_Unpack(params_[i].ptr()).unsafeGetTensorImpl()->bump_version();
    return unplanned_;
  }

  void release() { params_.clear(), held_.clear(); }

  void expect(const std::vector<int64_t>& addresses) {
    for (const auto& [ordinal, place] : address_places_) expected_[place] = addresses.at(ordinal);
  }

  bool idle = false;

 private:
  struct Hyperparameter {
    py::object key;
    std::optional<int> item;
  };

  bool planned(size_t ordinal) const { return ordinal < places_.size() && places_[ordinal] != UNPLANNED; }

  const at::Tensor& grad(size_t ordinal) const { return THPVariable_Unpack(params_[ordinal].ptr()).grad(); }

  static const void* storage_of(const at::Tensor& tensor) { return tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl(); }

  static py::object get(py::handle mapping, py::handle key) {
    if (!PyDict_Check(mapping.ptr())) return FIELD(mapping, get)(key);
    PyObject* value = PyDict_GetItemWithError(mapping.ptr(), key.ptr());
    if (!value && PyErr_Occurred()) throw py::error_already_set();
    return py::reinterpret_borrow<py::object>(value ? value : Py_None);
  }

  // A lookup hashes the tensor in Python. States are mostly in their parameters' order, so try the next one first.
  static py::object state_of(py::handle state, py::handle param, Py_ssize_t& cursor) {
    Py_ssize_t next = cursor;
    PyObject *key, *value;
    if (!PyDict_Check(state.ptr()) || !PyDict_Next(state.ptr(), &next, &key, &value) || key != param.ptr()) return get(state, param);
    cursor = next;
    return py::reinterpret_borrow<py::object>(value);
  }

  // Appends everything but the address, which it returns. It holds the memory if asked to, and
  // always on a CPU, whose loops run for long without the GIL.
  template <class Sink>
  int64_t describe(const at::Tensor& outer, Sink& out, bool holds = false) {
    if (!outer.key_set().has(c10::DispatchKey::Python)) return describe_plain(outer, out, holds);
    const auto [inner, tag] = unwrap_(outer).cast<std::pair<at::Tensor, int64_t>>();
    out.add(tag);
    return inner.key_set().has(c10::DispatchKey::Python) ? 0 : describe_plain(inner, out, holds);
  }

  // Elements from the first to the last, gaps included.
  static int64_t span(const c10::TensorImpl& impl) {
    if (!impl.numel() || impl.is_contiguous()) return impl.numel();
    int64_t last = 0;
    for (int64_t dim = 0; dim < impl.dim(); ++dim) last += (impl.sizes()[dim] - 1) * impl.strides()[dim];
    return last + 1;
  }

  template <class Sink>
  int64_t describe_plain(const at::Tensor& tensor, Sink& sink, bool holds) {
    const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
    const bool strided = impl.layout() == at::kStrided && impl.has_storage();
    const int64_t start = strided ? impl.storage_offset() * impl.itemsize() : 0;
    const bool fits = strided && start + span(impl) * impl.itemsize() <= impl.storage().nbytes();
    const c10::Device device = impl.device();
    // The small facts share one integer.
    sink.add(int64_t(tensor.scalar_type()) | int64_t(device.type()) << 8 | int64_t(uint8_t(device.index())) << 16 |
             int64_t(impl.layout()) << 24 | impl.dim() << 32 | int64_t(fits) << 48 | int64_t(impl.is_neg()) << 49 |
             int64_t(impl.is_conj()) << 50);
    for (int64_t size : impl.sizes()) sink.add(size);
    if (!strided) return 0;
    if (holds || device.is_cpu()) held_.push_back(impl.storage());
    for (int64_t stride : impl.strides()) sink.add(stride);
    return impl.numel() ? reinterpret_cast<int64_t>(impl.storage().data()) + start : 0;
  }

  // Compares a gradient with the plan's, and puts its address in the argument buffer.
  void read_gradient(size_t ordinal) {
    const at::Tensor& tensor = grad(ordinal);
    int64_t address = 0;
    if (!planned(ordinal)) {
      if (tensor.defined()) unplanned_.push_back(ordinal);
      return;
    }
    if (tensor.defined()) {
      Comparer layout{grad_layouts_.data() + grad_starts_[ordinal], grad_layouts_.data() + grad_starts_[ordinal + 1]};
      address = std::max<int64_t>(describe(tensor, layout, /*holds=*/true), 16);  // 0 means no gradient
      grads_fit_ &= layout.found_same();
      if (!THPVariable_Unpack(params_[ordinal].ptr()).is_inference()) written_.push_back(ordinal);
    } else {
      idle = true;
    }
    if (places_[ordinal] >= 0) argument_buffer_[places_[ordinal]] = address;
  }

  // Gradients are new in each step, so no trail leads to them. Each is found, then its storage, and then it is read.
  void advance_gradients(size_t ordinal) {
    for_each_line(grad(ordinal).unsafeGetTensorImpl(), sizeof(c10::TensorImpl), prefetch_line);
    if (ordinal >= LEAD - 1) for_each_line(storage_of(grad(ordinal - (LEAD - 1))), STORAGE_BYTES, prefetch_line);
    if (ordinal >= LEAD) read_gradient(ordinal - LEAD);
  }

  template <class Sink>
  void visit_value(py::handle value, Sink& sink) {
    // Anything but a tensor is known by its type.
    if (!THPVariable_Check(value.ptr())) return sink.add(reinterpret_cast<int64_t>(Py_TYPE(value.ptr())));
    const at::Tensor& tensor = THPVariable_Unpack(value.ptr());
    if constexpr (Sink::records) {
      trail_.add(value.ptr(), sizeof(PyObject) + sizeof(at::Tensor));
      trail_.add(tensor.unsafeGetTensorImpl(), sizeof(c10::TensorImpl));
      trail_.add(storage_of(tensor), STORAGE_BYTES);
    }
    sink.add(describe(tensor, sink));
  }

  // What the walk reads of a parameter beside its tensors.
  void extend_trail(py::handle param, py::handle entries) {
    const c10::TensorImpl& impl = *THPVariable_Unpack(param.ptr()).unsafeGetTensorImpl();
    trail_.add(impl.autograd_meta(), META_BYTES);
    const void* counter;  // a VariableVersion is a pointer to it
    std::memcpy(&counter, &impl.version_counter(), sizeof(counter));
    trail_.add(counter, 24);
    if (!PyDict_Check(entries.ptr())) return;
    trail_.add(entries.ptr(), sizeof(PyDictObject));
    trail_.add(reinterpret_cast<PyDictObject*>(entries.ptr())->ma_keys, KEYS_BYTES);
  }

  // Returns the number, and describes its kind: zero (0), not zero (1), None (2) or a device tensor (3).
  template <class Sink>
  double visit_hyperparameter(py::handle group, const Hyperparameter& hyperparameter, Sink& sink) {
    py::object value = get(group, hyperparameter.key);
    if (hyperparameter.item && !value.is_none()) value = value[py::int_(*hyperparameter.item)];
    if (value.is_none() || (!PyFloat_Check(value.ptr()) && THPVariable_Check(value.ptr()) && !THPVariable_Unpack(value.ptr()).is_cpu())) {
      sink.add(value.is_none() ? 2 : 3);
      return 0;
    }
    const double number = PyFloat_AsDouble(value.ptr());
    if (number == -1 && PyErr_Occurred()) throw py::error_already_set();
    sink.add(number != 0);
    return number;
  }

  template <class Sink>
  void visit_parameter(py::handle param, py::handle state, Py_ssize_t& cursor, Sink& sink) {
    visit_value(param, sink);
    if constexpr (Sink::records) address_places_.emplace_back(params_.size() - 1, expected_.size() - 1);
    const py::object entries = state_keys_.empty() ? py::object(py::none()) : state_of(state, param, cursor);
    if constexpr (Sink::records) extend_trail(param, entries);
    const int64_t size = entries.is_none() ? 0 : py::len(entries);
    sink.add(2 * size + THPVariable_Unpack(param.ptr()).requires_grad());
    if (size)
      for (const py::object& key : state_keys_) visit_value(get(entries, key), sink);
  }

  template <class Sink>
  void visit(py::handle groups, py::handle state, Sink& sink) {
    found_switches_.clear(), release();
    for (size_t ordinal = 0; ordinal < LEAD; ++ordinal) trail_.prefetch(ordinal);
    const int64_t count = py::len(groups);
    sink.add(count);
    if (count != expected_[0]) return;  // the argument buffer has room for no more
    double* numbers = reinterpret_cast<double*>(argument_buffer_);
    Py_ssize_t cursor = 0;
    for (py::handle group : groups) {
      for (const py::object& key : switches_) found_switches_.push_back(get(group, key));
      for (const Hyperparameter& hyperparameter : hyperparameters_) *numbers++ = visit_hyperparameter(group, hyperparameter, sink);
      const py::object params = get(group, params_key_);
      sink.add(py::len(params));
      for (py::handle param : params) {
        const size_t ordinal = params_.size();
        trail_.prefetch(ordinal + LEAD);
        if (!THPVariable_Check(param.ptr())) throw py::type_error("an optimizer can only optimize Tensors");
        params_.push_back(py::reinterpret_borrow<py::object>(param));
        if (planned(ordinal)) visit_parameter(param, state, cursor, sink);
        if constexpr (Sink::records) trail_.end_parameter();
        else advance_gradients(ordinal);
      }
    }
  }

  py::object watched_, unwrap_;
  py::str params_key_{"params"};
  std::vector<py::object> switches_, state_keys_;
  std::vector<int64_t> places_;
  std::vector<std::pair<size_t, size_t>> address_places_;  // a parameter's ordinal, and its place in a description
  std::vector<c10::Storage> held_;
  Trail trail_;
  int64_t* argument_buffer_;
  std::vector<Hyperparameter> hyperparameters_;
  Description expected_, grad_layouts_;
  std::vector<size_t> grad_starts_{0};  // each parameter's part of `grad_layouts_`
  std::vector<size_t> unplanned_, written_;  // ordinals
  bool grads_fit_ = true;
  std::vector<py::object> expected_switches_, found_switches_, params_;
};

// Several launches in one call from Python: through ctypes, each costs half as much again as the driver takes.
class Launches {
 public:
  Launches(py::handle entry_points, uintptr_t context, const std::vector<std::array<uintptr_t, 4>>& launches)
      : launch_kernel_(reinterpret_cast<LaunchKernel*>(FIELD(entry_points, launch_kernel).cast<uintptr_t>())),
        get_context_(reinterpret_cast<GetContext*>(FIELD(entry_points, get_context).cast<uintptr_t>())),
        context_(context),
        launches_(launches) {}

  // Launches nothing, and returns false, if the kernels' context is not the current one.
  bool operator()(uintptr_t stream) const {
    const py::gil_scoped_release unlocked;  // a launch blocks while the queue is full
    uintptr_t current = 0;
    if (get_context_(&current) || current != context_) return false;
    for (const auto& [function, blocks, threads, arguments] : launches_) {
      const int status = launch_kernel_(function, blocks, 1, 1, threads, 1, 1, 0, stream, arguments, 0);
      TORCH_CHECK(status == 0, "cuLaunchKernel failed with CUDA error ", status);
    }
    return true;
  }

 private:
  using LaunchKernel = int(uintptr_t, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, uintptr_t, uintptr_t, uintptr_t);
  using GetContext = int(uintptr_t*);
  LaunchKernel* launch_kernel_;
  GetContext* get_context_;
  uintptr_t context_;
  std::vector<std::array<uintptr_t, 4>> launches_;
};

// `param.grad = None` for all parameters. Python would first make an object for each gradient.
void drop_gradients(py::handle groups) {
  std::vector<at::Tensor> unlinked;  // freed last: that may release the GIL, while another thread steps
  for (py::handle group : groups)
    for (py::handle param : py::object(group[(NAME(params))])) {
      if (THPVariable_CheckExact(param.ptr())) {
        const at::Tensor& tensor = THPVariable_Unpack(param.ptr());
        if (tensor.grad().defined()) unlinked.push_back(std::move(tensor.mutable_grad()));
      } else {  // a subclass may have its own idea of the attribute
        const py::object held = FIELD(param, grad);
        py::setattr(param, NAME(grad), py::none());
      }
    }
}

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  py::class_<Walk>(module, "Walk")
      .def(py::init<py::object, py::handle, py::handle>())
      .def("read", &Walk::read)
      .def("release", &Walk::release)
      .def("expect", &Walk::expect)
      .def_readonly("idle", &Walk::idle);
  module.def("drop_gradients", &drop_gradients);
  py::class_<Launches>(module, "Launches", py::module_local())
      .def(py::init<py::handle, uintptr_t, const std::vector<std::array<uintptr_t, 4>>&>())
      .def("run", &Launches::operator());
}
