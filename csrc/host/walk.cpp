// The per-step walk over an optimizer's parameters. fusedopt/engine/change_detection.py says what it is for,
// and does the same on machines with no compiler. The step's launches are here too, to spare a second build.
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <array>
#include <vector>

#include "fields.h"

namespace {

constexpr int64_t UNPLANNED = -2;
using Description = std::vector<int64_t>;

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
    visit(groups, state);
    expected_ = found_;
    expected_switches_ = std::move(found_switches_);
    // A gradient that is missing now must, when it comes, be laid out like its parameter.
    for (const py::object& param : params_) {
      Description& layout = grads_.emplace_back();
      const at::Tensor& grad = THPVariable_Unpack(param.ptr()).grad();
      if (planned(grads_.size() - 1)) describe(grad.defined() ? grad : THPVariable_Unpack(param.ptr()), layout);
    }
    release();
  }

  std::optional<std::vector<size_t>> read(py::handle groups, py::handle state, py::handle /* live */) {
    visit(groups, state);
    if (found_ != expected_ || params_.size() != places_.size()) return {};
    for (size_t i = 0; i < found_switches_.size(); ++i)
      if (!found_switches_[i].is(expected_switches_[i]) && !found_switches_[i].equal(expected_switches_[i])) return {};
    std::vector<size_t> unplanned;
    idle = false;
    for (size_t i = 0; i < params_.size(); ++i) {
      const at::Tensor& grad = THPVariable_Unpack(params_[i].ptr()).grad();
      int64_t address = 0;
      if (!planned(i)) {
        if (grad.defined()) unplanned.push_back(i);
      } else if (grad.defined()) {
        layout_.clear();
        address = std::max<int64_t>(describe(grad, layout_, /*holds=*/true), 16);  // 0 means no gradient
        if (layout_ != grads_[i]) return {};
      } else {
        idle = true;
      }
      if (places_[i] >= 0) argument_buffer_[places_[i]] = address;
    }
    for (size_t i = 0; i < params_.size(); ++i) {
      const at::Tensor& tensor = THPVariable_Unpack(params_[i].ptr());
      if (planned(i) && tensor.grad().defined() && !tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
    }
    return unplanned;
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
  int64_t describe(const at::Tensor& outer, Description& out, bool holds = false) {
    if (!outer.key_set().has(c10::DispatchKey::Python)) return describe_plain(outer, out, holds);
    const auto [inner, tag] = unwrap_(outer).cast<std::pair<at::Tensor, int64_t>>();
    out.push_back(tag);
    return inner.key_set().has(c10::DispatchKey::Python) ? 0 : describe_plain(inner, out, holds);
  }

  // Elements from the first to the last, gaps included.
  static int64_t span(const c10::TensorImpl& impl) {
    if (!impl.numel() || impl.is_contiguous()) return impl.numel();
    int64_t last = 0;
    for (int64_t dim = 0; dim < impl.dim(); ++dim) last += (impl.sizes()[dim] - 1) * impl.strides()[dim];
    return last + 1;
  }

  int64_t describe_plain(const at::Tensor& tensor, Description& out, bool holds) {
    const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
    const bool strided = impl.layout() == at::kStrided && impl.has_storage();
    const int64_t start = strided ? impl.storage_offset() * impl.itemsize() : 0;
    const bool fits = strided && start + span(impl) * impl.itemsize() <= impl.storage().nbytes();
    const c10::Device device = impl.device();
    // The small facts share one integer.
    out.push_back(int64_t(tensor.scalar_type()) | int64_t(device.type()) << 8 | int64_t(uint8_t(device.index())) << 16 |
                  int64_t(impl.layout()) << 24 | impl.dim() << 32 | int64_t(fits) << 48 | int64_t(impl.is_neg()) << 49 |
                  int64_t(impl.is_conj()) << 50);
    for (int64_t size : impl.sizes()) out.push_back(size);
    if (!strided) return 0;
    if (holds || device.is_cpu()) held_.push_back(impl.storage());
    for (int64_t stride : impl.strides()) out.push_back(stride);
    return impl.numel() ? reinterpret_cast<int64_t>(impl.storage().data()) + start : 0;
  }

  // The walk waits mostly for memory, so it prefetches where a later tensor was when the plan was made.
  // A prefetch of freed memory is harmless.
  void look_ahead(const at::Tensor& tensor) {
    const c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
    if (expected_.empty()) {
      trail_.push_back({reinterpret_cast<const char*>(impl), impl->unsafe_storage().unsafeGetStorageImpl()});
    } else if (++ahead_ < trail_.size()) {
      for (size_t offset = 0; offset < sizeof(c10::TensorImpl); offset += 64) __builtin_prefetch(trail_[ahead_].first + offset);
      __builtin_prefetch(trail_[ahead_].second);
    }
  }

  void visit_value(py::handle value) {
    if (THPVariable_Check(value.ptr())) look_ahead(THPVariable_Unpack(value.ptr()));
    // Anything but a tensor is known by its type.
    const int64_t address = THPVariable_Check(value.ptr()) ? describe(THPVariable_Unpack(value.ptr()), found_)
                                                           : reinterpret_cast<int64_t>(Py_TYPE(value.ptr()));
    found_.push_back(address);
  }

  // Returns the number, and describes its kind: zero (0), not zero (1), None (2) or a device tensor (3).
  double visit_hyperparameter(py::handle group, const Hyperparameter& hyperparameter) {
    py::object value = get(group, hyperparameter.key);
    if (hyperparameter.item && !value.is_none()) value = value[py::int_(*hyperparameter.item)];
    if (value.is_none() || (!PyFloat_Check(value.ptr()) && THPVariable_Check(value.ptr()) && !THPVariable_Unpack(value.ptr()).is_cpu())) {
      found_.push_back(value.is_none() ? 2 : 3);
      return 0;
    }
    const double number = PyFloat_AsDouble(value.ptr());
    if (number == -1 && PyErr_Occurred()) throw py::error_already_set();
    found_.push_back(number != 0);
    return number;
  }

  void visit(py::handle groups, py::handle state) {
    found_.clear(), found_switches_.clear(), release();
    ahead_ = 8;  // about two parameters with their state
    const size_t count = py::len(groups);
    found_.push_back(count);
    if (!expected_.empty() && expected_[0] != found_[0]) return;  // the argument buffer has room for no more
    double* numbers = reinterpret_cast<double*>(argument_buffer_);
    Py_ssize_t cursor = 0;
    for (py::handle group : groups) {
      for (const py::object& key : switches_) found_switches_.push_back(get(group, key));
      for (const Hyperparameter& hyperparameter : hyperparameters_) *numbers++ = visit_hyperparameter(group, hyperparameter);
      const py::object params = get(group, params_key_);
      found_.push_back(py::len(params));
      for (py::handle param : params) {
        if (!THPVariable_Check(param.ptr())) throw py::type_error("an optimizer can only optimize Tensors");
        params_.push_back(py::reinterpret_borrow<py::object>(param));
        if (!planned(params_.size() - 1)) continue;
        visit_value(param);
        if (expected_.empty()) address_places_.emplace_back(params_.size() - 1, found_.size() - 1);
        const py::object entries = state_keys_.empty() ? py::object(py::none()) : state_of(state, param, cursor);
        const int64_t size = entries.is_none() ? 0 : py::len(entries);
        found_.push_back(2 * size + THPVariable_Unpack(param.ptr()).requires_grad());
        if (size)
          for (const py::object& key : state_keys_) visit_value(get(entries, key));
      }
    }
  }

  py::object watched_, unwrap_;
  py::str params_key_{"params"};
  std::vector<py::object> switches_, state_keys_;
  std::vector<int64_t> places_;
  std::vector<std::pair<size_t, size_t>> address_places_;  // a parameter's ordinal, and its place in a description
  std::vector<c10::Storage> held_;
  std::vector<std::pair<const char*, const void*>> trail_;
  size_t ahead_ = 0;
  int64_t* argument_buffer_;
  std::vector<Hyperparameter> hyperparameters_;
  Description expected_, found_, layout_;
  std::vector<Description> grads_;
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

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  py::class_<Walk>(module, "Walk")
      .def(py::init<py::object, py::handle, py::handle>())
      .def("read", &Walk::read)
      .def("release", &Walk::release)
      .def("expect", &Walk::expect)
      .def_readonly("idle", &Walk::idle);
  py::class_<Launches>(module, "Launches", py::module_local())
      .def(py::init<py::handle, uintptr_t, const std::vector<std::array<uintptr_t, 4>>&>())
      .def("run", &Launches::operator());
}
