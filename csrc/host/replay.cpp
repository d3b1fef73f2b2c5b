// Replays an operator's plans behind one autograd node. It knows no operator.
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/custom_function.h>

#include <mutex>

#include "plan.h"

namespace fusedopt {

using torch::autograd::AutogradContext;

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
    // An output that is listed twice becomes two tensors, so that each gets its own gradient.
    for (size_t i = 1; i < results.size(); ++i) {
      for (size_t j = 0; j < i; ++j) {
        if (results[i].is_same(results[j])) results[i] = results[j].tensor_data();
      }
    }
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
  const py::module_ plan = py::module_::import("fusedopt.runtime.replay.plan");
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
