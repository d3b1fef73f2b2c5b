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
  Call(std::shared_ptr<Plan> plan, py::object owner)
      : forward(std::move(plan)), owner_(std::move(owner)) {}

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

// What backward needs beside the saved tensors.
struct Remembered : torch::CustomClassHolder {
  c10::intrusive_ptr<Call> call;
  c10::SmallVector<bool, 16> is_tensor;  // for each input
  std::vector<double> scalars;
};

struct Replay : torch::autograd::Function<Replay> {
  // Autograd cannot take undefined tensors, so it sees only the `present` inputs.
  static variable_list forward(AutogradContext* ctx, at::TensorList /*present*/, Values* values,
                               const c10::intrusive_ptr<Call>* call) {
    auto remembered = c10::make_intrusive<Remembered>();
    remembered->call = *call;
    for (const at::Tensor& tensor : values->tensors) remembered->is_tensor.push_back(tensor.defined());
    remembered->scalars = values->scalars;
    ctx->saved_data["call"] = c10::IValue::make_capsule(std::move(remembered));
    ctx->set_materialize_grads(false);
    variable_list results = (*call)->forward->run(std::move(*values));
    ctx->save_for_backward({results.begin() + (*call)->forward->outputs, results.end()});
    results.resize((*call)->forward->outputs);
    // An output that is listed twice becomes two tensors, so that each gets its own gradient.
    for (size_t i = 1; i < results.size(); ++i) {
      for (size_t j = 0; j < i; ++j) {
        if (results[i].is_same(results[j])) results[i] = results[j].tensor_data();
      }
    }
    return results;
  }

  static variable_list backward(AutogradContext* ctx, variable_list given) {
    const auto remembered =
        c10::static_intrusive_pointer_cast<Remembered>(ctx->saved_data["call"].toCapsule());
    const auto& is_tensor = remembered->is_tensor;
    std::vector<bool> needs(is_tensor.size());
    for (size_t i = 0, edge = 0; i < needs.size(); ++i) {
      needs[i] = is_tensor[i] && ctx->needs_input_grad(edge++);
    }
    for (at::Tensor& saved : ctx->get_saved_variables()) given.push_back(std::move(saved));
    Values values(std::move(given), remembered->scalars);
    variable_list all = remembered->call->backward(std::move(values), needs), grads;
    grads.reserve(needs.size() + 2);
    for (size_t i = 0; i < needs.size(); ++i) {
      if (is_tensor[i]) grads.push_back(std::move(all.at(i)));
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
  module.def("kinds_and_sizes", &kinds_and_sizes);
  module.def("layout_key", &layout_key);
  py::class_<Plan, std::shared_ptr<Plan>>(module, "Plan", py::module_local())
      .def(py::init<const py::tuple&, const py::list&, c10::Device, uintptr_t>())
      .def_readonly("outputs", &Plan::outputs)
      .def("resized", &Plan::resized)
      .def("run", &run);
  py::class_<Call, c10::intrusive_ptr<Call>>(module, "Call", py::module_local())
      .def(py::init([](std::shared_ptr<Plan> plan, py::object owner) {
        return c10::make_intrusive<Call>(std::move(plan), std::move(owner));
      }))
      .def("__call__", &fusedopt::apply);
}
