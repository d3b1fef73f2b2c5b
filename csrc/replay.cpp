// Replays the allocations and kernel launches that fusedopt/runtime/plan.py recorded, behind one
// autograd node. It knows no operator and includes no CUDA header: Python hands it the driver's
// entry points.
#include <ATen/ops/empty_strided.h>
#include <c10/core/DeviceGuard.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include <bit>
#include <mutex>
#include <utility>

namespace fusedopt {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using Sizes = c10::SmallVector<int64_t, 6>;
using Key = c10::SmallVector<int64_t, 96>;

struct Driver {
  int (*launch_kernel)(void* function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                       unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                       void* stream, void** parameters, void** extra);
  int (*get_context)(void** context);
  int (*set_context)(void* context);
  int (*get_stream)(int device, void** stream);
};
static Driver driver;

static void check(int status, const char* call) {
  TORCH_CHECK(status == 0, "fusedopt: ", call, " failed with CUDA error ", status);
}

// Makes a device's primary context current. A new thread, such as autograd's, starts with none.
class ContextGuard {
 public:
  explicit ContextGuard(void* context) {
    check(driver.get_context(&previous_), "cuCtxGetCurrent");
    if (previous_ == context) {
      previous_ = nullptr;
    } else {
      check(driver.set_context(context), "cuCtxSetCurrent");
    }
  }
  ~ContextGuard() {
    if (previous_) driver.set_context(previous_);
  }

 private:
  void* previous_ = nullptr;
};

// An operator's inputs. `tensors` keeps every position, and is undefined at a None or a float.
struct Values {
  variable_list tensors;
  std::vector<double> scalars;

  explicit Values(variable_list given, std::vector<double> floats)
      : tensors(std::move(given)), scalars(std::move(floats)) {}

  explicit Values(const py::tuple& inputs) {
    tensors.reserve(inputs.size() + 8);
    for (py::handle value : inputs) {
      const bool is_float = PyFloat_CheckExact(value.ptr());
      if (is_float) scalars.push_back(PyFloat_AS_DOUBLE(value.ptr()));
      tensors.push_back(is_float || value.is_none() ? at::Tensor() : value.cast<at::Tensor>());
    }
  }
};

// An attribute by a name that is interned once: with a new row count, every call builds plans.
#define FIELD(owner, name)                                                \
  [](py::handle from) -> py::object {                                     \
    static const py::handle interned = PyUnicode_InternFromString(#name); \
    return from.attr(interned);                                           \
  }(owner)

static int64_t integer(py::handle number) {
  const int64_t value = PyLong_AsLongLong(number.ptr());
  if (value == -1 && PyErr_Occurred()) throw py::error_already_set();
  return value;
}

static Sizes sizes_of(const py::tuple& numbers) {
  Sizes sizes;
  for (py::handle number : numbers) sizes.push_back(integer(number));
  return sizes;
}

static at::ScalarType dtype_of(py::handle spec) {
  return FIELD(spec, dtype).cast<at::ScalarType>();
}

static int64_t float_bits(double value) { return std::bit_cast<uint32_t>(static_cast<float>(value)); }

struct Buffer {
  static constexpr int kRandom = -2;
  static constexpr int64_t kSeeds = int64_t{1} << 62;
  Sizes shape, strides;
  at::ScalarType dtype;
  int source;  // the slot that it copies, if not negative

  explicit Buffer(py::handle spec)
      : shape(sizes_of(FIELD(spec, shape))),
        strides(sizes_of(FIELD(spec, strides))),
        dtype(dtype_of(spec)),
        source(integer(FIELD(spec, source))) {}

  at::Tensor allocate(c10::Device device, const variable_list& slots) const {
    at::Tensor tensor = at::empty_strided(shape, strides, at::TensorOptions(device).dtype(dtype));
    if (source >= 0) tensor.copy_(slots.at(source));
    // Drawn by a torch operator, so manual_seed, checkpointing and graph replay all hold.
    if (source == kRandom) tensor.random_(kSeeds);
    return tensor;
  }
};

// The classes of fusedopt/runtime/plan.py. They are never released.
static py::handle spec_class, scalar_class;

static bool is_spec(py::handle value) { return py::type::handle_of(value).is(spec_class); }

static bool is_aligned(const at::Tensor& tensor) {
  return reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0;
}

static py::tuple tuple_of(at::IntArrayRef numbers) {
  py::tuple tuple(numbers.size());
  for (size_t i = 0; i < numbers.size(); ++i) {
    PyTuple_SET_ITEM(tuple.ptr(), i, py::int_(numbers[i]).release().ptr());
  }
  return tuple;
}

// As `specs_of` in fusedopt/runtime/recording.py, only quicker.
static py::list specs_of(const variable_list& tensors) {
  py::list specs;
  for (const at::Tensor& tensor : tensors) {
    specs.append(tensor.defined() ? spec_class(specs.size(), tuple_of(tensor.sizes()),
                                               tuple_of(tensor.strides()), tensor.scalar_type(),
                                               is_aligned(tensor))
                                  : py::none());
  }
  return specs;
}

static py::list specs_of_inputs(const py::tuple& inputs) {
  py::list specs = specs_of(Values(inputs).tensors);
  for (size_t i = 0, scalars = 0; i < inputs.size(); ++i) {
    if (PyFloat_CheckExact(inputs[i].ptr())) specs[i] = scalar_class(scalars++);
  }
  return specs;
}

// One letter for each kernel argument. Arguments with the same letters share a compiled kernel.
static py::bytes argument_kinds(const py::tuple& arguments) {
  std::string kinds;
  for (py::handle value : arguments) {
    if (PyLong_Check(value.ptr())) {
      const int64_t number = integer(value);
      const int twos = number == 1 ? 5 : std::countr_zero(static_cast<uint64_t>(number | 16));
      kinds += static_cast<char>((std::in_range<int32_t>(number) ? 'a' : 'A') + twos);
    } else if (is_spec(value)) {
      const bool aligned = FIELD(value, aligned).ptr() == Py_True;
      kinds += static_cast<char>((aligned ? 128 : 192) + static_cast<int>(dtype_of(value)));
    } else {
      kinds += value.is_none() ? '-' : '.';
    }
  }
  return kinds;
}

struct Argument {
  enum Kind { kConstant, kTensor, kScalar } kind;
  int64_t value;  // the bits, the slot or the scalar's index

  static Argument from(py::handle value) {
    if (PyLong_Check(value.ptr())) return {kConstant, integer(value)};
    if (PyFloat_Check(value.ptr())) return {kConstant, float_bits(value.cast<double>())};
    if (is_spec(value)) return {kTensor, integer(FIELD(value, slot))};
    return {kScalar, integer(FIELD(value, index))};
  }

  int64_t bits(const Values& values) const {
    if (kind == kConstant) return value;
    if (kind == kScalar) return float_bits(values.scalars.at(value));
    return reinterpret_cast<int64_t>(values.tensors.at(value).data_ptr());
  }
};

struct Launch {
  static constexpr int kScratchPointers = 2;  // Triton's last parameters, checked to be unused
  void* function;
  unsigned threads, shared_bytes;
  Sizes grid;
  std::vector<Argument> arguments;

  Launch(py::handle launch, const py::tuple& handle)
      : function(reinterpret_cast<void*>(handle[0].cast<uintptr_t>())),
        threads(handle[1].cast<unsigned>()),
        shared_bytes(handle[2].cast<unsigned>()),
        grid(sizes_of(FIELD(launch, grid))) {
    const py::tuple given = FIELD(launch, arguments);
    arguments.reserve(given.size());
    for (int64_t position : sizes_of(handle[3])) arguments.push_back(Argument::from(given[position]));
  }

  void run(const Values& values, void* stream) const {
    // The driver reads as many bytes as each parameter has, and the low ones come first.
    static_assert(std::endian::native == std::endian::little);
    c10::SmallVector<int64_t, 32> words;
    for (const Argument& argument : arguments) words.push_back(argument.bits(values));
    words.append(kScratchPointers, 0);
    c10::SmallVector<void*, 32> parameters;
    for (int64_t& word : words) parameters.push_back(&word);
    check(driver.launch_kernel(function, grid[0], grid[1], grid[2], threads, 1, 1, shared_bytes,
                               stream, parameters.data(), nullptr),
          "cuLaunchKernel");
  }
};

class Plan {
 public:
  Plan(const py::tuple& plan, const py::list& handles, c10::Device device, uintptr_t context)
      : results_(sizes_of(plan[2])),
        mutated_(sizes_of(plan[3])),
        device_(device),
        context_(reinterpret_cast<void*>(context)) {
    const py::list buffers = plan[0], launches = plan[1];
    buffers_.reserve(buffers.size());
    for (py::handle spec : buffers) buffers_.emplace_back(spec);
    for (size_t i = 0; i < launches.size(); ++i) launches_.emplace_back(launches[i], handles[i]);
  }

  variable_list run(Values values) const {
    const c10::DeviceGuard on_device(device_);
    variable_list& slots = values.tensors;
    for (const at::Tensor& tensor : slots) {  // a saved weight may have moved since forward
      TORCH_CHECK(!tensor.defined() || tensor.device() == device_, "Expected all tensors to be on ",
                  device_, ", but found one on ", tensor.device());
    }
    for (int64_t slot : mutated_) torch::autograd::impl::bump_version(slots.at(slot));
    {
      const at::AutoDispatchBelowADInplaceOrView without_autograd;
      for (const Buffer& buffer : buffers_) slots.push_back(buffer.allocate(device_, slots));
    }
    const ContextGuard in_context(context_);
    void* stream = nullptr;
    check(driver.get_stream(device_.index(), &stream), "finding the current stream");
    for (const Launch& launch : launches_) launch.run(values, stream);
    variable_list results;
    results.reserve(results_.size());
    for (int64_t slot : results_) results.push_back(slot < 0 ? at::Tensor() : slots.at(slot));
    return results;
  }

 private:
  std::vector<Buffer> buffers_;
  std::vector<Launch> launches_;
  Sizes results_, mutated_;
  c10::Device device_;
  void* context_;
};

// Whether a dispatch mode, a tracer or a torch.func transform expects to see every operator.
static bool intercepted() {
  using c10::DispatchKey;
  constexpr c10::DispatchKeySet keys({DispatchKey::Python, DispatchKey::Tracer,
                                      DispatchKey::FuncTorchDynamicLayerFrontMode,
                                      DispatchKey::Functionalize, DispatchKey::PreDispatch});
  return c10::impl::tls_local_dispatch_key_set().included_.has_any(keys);
}

// Adds all that a plan may depend on. False if the tensor is more than the memory it points to.
static bool describe(const at::Tensor& tensor, Key& key) {
  if (!tensor.defined()) {
    key.push_back(-1);
    return true;
  }
  const auto keys = tensor.key_set() - c10::autograd_dispatch_keyset_with_ADInplaceOrView -
                    c10::autocast_dispatch_keyset;
  if (keys.highestFunctionalityKey() != c10::DispatchKey::Dense || tensor.is_meta() ||
      tensor._fw_grad(0).defined()) {
    return false;
  }
  const c10::Device device = tensor.device();
  key.append({tensor.dim(), static_cast<int64_t>(tensor.scalar_type()),
              static_cast<int64_t>(device.type()), device.index(), is_aligned(tensor)});
  key.append(tensor.sizes().begin(), tensor.sizes().end());
  key.append(tensor.strides().begin(), tensor.strides().end());
  return true;
}

static py::object layout_key(const py::tuple& inputs) {
  if (intercepted()) return py::none();
  Key key;
  bool needs_backward = false;
  for (py::handle value : inputs) {
    if (value.is_none() || PyFloat_CheckExact(value.ptr())) {
      key.push_back(value.is_none() ? -1 : -2);
    } else if (THPVariable_CheckExact(value.ptr()) && describe(THPVariable_Unpack(value.ptr()), key)) {
      needs_backward |= THPVariable_Unpack(value.ptr()).requires_grad();
    } else {
      return py::none();
    }
  }
  key.push_back(needs_backward && at::GradMode::is_enabled());
  return py::bytes(reinterpret_cast<const char*>(key.data()), key.size_in_bytes());
}

// A forward plan and its backward plans. Autograd nodes share it, so it outlives its cache entry.
class Call : public torch::CustomClassHolder {
 public:
  Call(std::shared_ptr<Plan> plan, size_t outputs, py::object owner)
      : forward(std::move(plan)), outputs(outputs), owner_(std::move(owner)) {}

  ~Call() override {
    if (Py_IsInitialized()) {  // the last node may die on a thread without the GIL
      const py::gil_scoped_acquire gil;
      owner_ = py::object();
    } else {
      owner_.release();
    }
  }

  // `given` holds the outputs' gradients and then the saved tensors.
  variable_list backward(Values given, const std::vector<bool>& needs) {
    Key key(needs.begin(), needs.end());
    bool plain = !at::GradMode::is_enabled() && !intercepted();
    for (const at::Tensor& tensor : given.tensors) plain = plain && describe(tensor, key);
    if (const auto plan = plain ? backward_plan(key, given.tensors, needs) : nullptr) {
      return plan->run(std::move(given));
    }
    const py::gil_scoped_acquire gil;
    return Values(owner_.attr("backward")(given.tensors, given.scalars, needs)).tensors;
  }

  const std::shared_ptr<Plan> forward;
  const size_t outputs;

 private:
  static constexpr size_t kMostBackwardPlans = 16;

  // Null if only Python can run it.
  std::shared_ptr<Plan> backward_plan(const Key& key, const variable_list& given,
                                      const std::vector<bool>& needs) {
    {
      const std::lock_guard lock(mutex_);
      for (const auto& [known, plan] : backward_plans_) {
        if (known == key) return plan;
      }
    }
    std::shared_ptr<Plan> plan;
    {
      const py::gil_scoped_acquire gil;  // never while holding the mutex
      const py::object recorded = owner_.attr("record_backward")(specs_of(given), needs);
      if (py::isinstance<Plan>(recorded)) plan = recorded.cast<std::shared_ptr<Plan>>();
    }
    const std::lock_guard lock(mutex_);
    if (backward_plans_.size() == kMostBackwardPlans) backward_plans_.erase(backward_plans_.begin());
    backward_plans_.emplace_back(key, plan);
    return plan;
  }

  py::object owner_;
  std::mutex mutex_;
  std::vector<std::pair<Key, std::shared_ptr<Plan>>> backward_plans_;
};

struct Replay : torch::autograd::Function<Replay> {
  // Autograd cannot take undefined tensors, so it sees only the `present` inputs.
  static variable_list forward(AutogradContext* ctx, at::TensorList /*present*/, Values* values,
                               const c10::intrusive_ptr<Call>* call) {
    int64_t positions = 0;
    for (size_t i = 0; i < values->tensors.size(); ++i) {
      positions |= int64_t{values->tensors[i].defined()} << i;
    }
    ctx->saved_data["call"] = c10::IValue::make_capsule(*call);
    ctx->saved_data["present"] = positions | int64_t{1} << values->tensors.size();
    if (!values->scalars.empty()) ctx->saved_data["scalars"] = values->scalars;
    ctx->set_materialize_grads(false);
    variable_list results = (*call)->forward->run(std::move(*values));
    ctx->save_for_backward({results.begin() + (*call)->outputs, results.end()});
    results.resize((*call)->outputs);
    return results;
  }

  static variable_list backward(AutogradContext* ctx, variable_list given) {
    const auto call = c10::static_intrusive_pointer_cast<Call>(ctx->saved_data["call"].toCapsule());
    const uint64_t present = ctx->saved_data["present"].toInt();  // its top bit marks the count
    const auto scalars = ctx->saved_data.find("scalars");
    std::vector<bool> needs(std::bit_width(present) - 1);
    for (size_t i = 0, edge = 0; i < needs.size(); ++i) {
      needs[i] = (present >> i & 1) && ctx->needs_input_grad(edge++);
    }
    for (at::Tensor& saved : ctx->get_saved_variables()) given.push_back(std::move(saved));
    Values values(std::move(given), scalars == ctx->saved_data.end()
                                        ? std::vector<double>()
                                        : scalars->second.toDoubleVector());
    variable_list all = call->backward(std::move(values), needs), grads;
    for (size_t i = 0; i < needs.size(); ++i) {
      if (present >> i & 1) grads.push_back(std::move(all.at(i)));
    }
    grads.resize(grads.size() + 2);  // for `values` and `call`
    return grads;
  }
};

static variable_list apply(const c10::intrusive_ptr<Call>& call, const py::tuple& inputs) {
  HANDLE_TH_ERRORS
  Values values(inputs);
  const py::gil_scoped_release no_gil;  // a launch blocks when the GPU's queue is full
  variable_list present;
  bool needs_backward = false;
  for (const at::Tensor& tensor : values.tensors) {
    if (!tensor.defined()) continue;
    present.push_back(tensor);
    needs_backward |= tensor.requires_grad();
  }
  if (needs_backward && at::GradMode::is_enabled()) {
    return Replay::apply(at::TensorList(present), &values, &call);
  }
  return call->forward->run(std::move(values));
  END_HANDLE_TH_ERRORS_PYBIND
}

static variable_list run(const Plan& plan, const py::tuple& inputs) {
  HANDLE_TH_ERRORS
  Values values(inputs);
  const py::gil_scoped_release no_gil;
  return plan.run(std::move(values));
  END_HANDLE_TH_ERRORS_PYBIND
}

static void bind(uintptr_t launch, uintptr_t get_context, uintptr_t set_context, uintptr_t stream) {
  driver = {reinterpret_cast<decltype(Driver::launch_kernel)>(launch),
            reinterpret_cast<decltype(Driver::get_context)>(get_context),
            reinterpret_cast<decltype(Driver::set_context)>(set_context),
            reinterpret_cast<decltype(Driver::get_stream)>(stream)};
}

}  // namespace fusedopt

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  using namespace fusedopt;
  const py::module_ plan = py::module_::import("fusedopt.runtime.plan");
  spec_class = py::object(plan.attr("Spec")).release();
  scalar_class = py::object(plan.attr("Scalar")).release();
  module.def("specs_of", &specs_of_inputs);
  module.def("bind", &fusedopt::bind);
  module.def("argument_kinds", &argument_kinds);
  module.def("layout_key", &layout_key);
  py::class_<Plan, std::shared_ptr<Plan>>(module, "Plan", py::module_local())
      .def(py::init<const py::tuple&, const py::list&, c10::Device, uintptr_t>())
      .def("run", &run);
  py::class_<Call, c10::intrusive_ptr<Call>>(module, "Call", py::module_local())
      .def(py::init([](std::shared_ptr<Plan> plan, size_t outputs, py::object owner) {
        return c10::make_intrusive<Call>(std::move(plan), outputs, std::move(owner));
      }))
      .def("__call__", &fusedopt::apply);
}
