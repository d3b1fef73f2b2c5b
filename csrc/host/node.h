// Replays an operator's plans behind one autograd node. It knows no operator.
#pragma once
#include <torch/csrc/autograd/function.h>

#include <algorithm>
#include <mutex>
#include <span>

#include "plan.h"

namespace fusedopt {

using torch::autograd::SavedVariable;
using Needs = uint64_t;  // a bit for each input whose gradient is wanted

// A forward plan and its backward plans. Autograd nodes share it, so it outlives its cache entry.
class Call {
 public:
  Call(std::shared_ptr<Plan> plan, py::object owner)
      : forward(std::move(plan)), owner_(std::move(owner)) {}

  ~Call() {
    if (Py_IsInitialized()) {  // the last node may die on a thread without the GIL
      const py::gil_scoped_acquire gil;
      owner_ = py::object();
    } else {
      owner_.release();
    }
  }

  // `given` holds the outputs' gradients and then the saved tensors.
  variable_list backward(Values given, Needs needs, size_t inputs) {
    Key key{static_cast<int64_t>(needs)};
    bool plain = !at::GradMode::is_enabled() && !intercepted();
    for (const at::Tensor& tensor : given.tensors) plain = plain && describe(tensor, key);
    if (const auto plan = plain ? backward_plan(key, given.tensors, needs, inputs) : nullptr) {
      return plan->run(given);
    }
    const py::gil_scoped_acquire gil;
    const py::object tensors = steal(list_of(given.tensors));
    return Values(FIELD(owner_, backward)(tensors, given.scalars, flags(needs, inputs))).tensors;
  }

  const std::shared_ptr<Plan> forward;

 private:
  static constexpr size_t kMostBackwardPlans = 16;

  static py::list flags(Needs needs, size_t inputs) {
    py::list list;
    for (size_t i = 0; i < inputs; ++i) list.append(py::bool_(needs >> i & 1));
    return list;
  }

  // Null if only Python can run it.
  std::shared_ptr<Plan> backward_plan(const Key& key, const variable_list& given, Needs needs,
                                      size_t inputs) {
    {
      const std::lock_guard lock(mutex_);
      for (const auto& [known, plan] : backward_plans_) {
        if (known == key) return plan;
      }
    }
    std::shared_ptr<Plan> plan;
    {
      const py::gil_scoped_acquire gil;  // never while holding the mutex
      const py::object made = FIELD(owner_, record_backward)(specs_of(given), flags(needs, inputs));
      if (py::isinstance<Plan>(made)) plan = made.cast<std::shared_ptr<Plan>>();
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

// A node as torch's own operators have. `autograd::Function` would describe every input and output
// once more, which takes as long as a launch. It has an edge for each input, tensor or not.
struct Replay : torch::autograd::Node {
  explicit Replay(torch::autograd::edge_list&& edges) : Node(std::move(edges)) {}

  std::string name() const override { return "fusedopt::Replay"; }

  variable_list apply(variable_list&& given) override {
    const size_t inputs = num_outputs();
    Needs needs = 0;
    for (size_t i = 0; i < inputs; ++i) needs |= Needs{task_should_compute_output(i)} << i;
    {
      const std::lock_guard lock(mutex_);
      const auto self = getptr();
      given.reserve(given.size() + saved.size() + kSpareSlots);
      for (const SavedVariable& tensor : saved) given.push_back(tensor.unpack(self));
    }
    return call->backward(Values(std::move(given), scalars), needs, inputs);
  }

  void release_variables() override {
    const std::lock_guard lock(mutex_);
    for (SavedVariable& tensor : saved) tensor.reset_data();
  }

  std::shared_ptr<Call> call;
  std::vector<SavedVariable> saved;
  std::vector<double> scalars;
};

// Older versions of torch hold a node by `shared_ptr`, and free a long chain through `deleteNode`.
template <typename Kind>
static auto new_node(torch::autograd::edge_list&& edges) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Kind>) {
    return c10::make_intrusive<Kind>(std::move(edges));
  } else {
    return std::shared_ptr<Kind>(new Kind(std::move(edges)), [](Kind* node) { deleteNode(node); });
  }
}

static void announce(const auto& node) {
  if constexpr (requires { fire_node_creation_hooks(node); }) fire_node_creation_hooks(node);
}

// The outputs of a call, in autograd's graph if an input requires a gradient.
static variable_list forward(const std::shared_ptr<Call>& call, Values& values) {
  const size_t inputs = values.tensors.size(), outputs = call->forward->outputs;
  const auto trains = [](const at::Tensor& x) { return x.defined() && x.requires_grad(); };
  // Inference mode makes no graph, even inside `enable_grad`.
  if (!at::GradMode::is_enabled() || c10::InferenceMode::is_enabled() || std::ranges::none_of(values.tensors, trains)) {
    variable_list results = call->forward->run(values);
    results.resize(outputs);
    return results;
  }
  TORCH_INTERNAL_ASSERT(inputs <= 8 * sizeof(Needs));
  torch::autograd::edge_list edges(inputs);
  for (size_t i = 0; i < inputs; ++i) {
    if (trains(values.tensors[i])) edges[i] = torch::autograd::impl::gradient_edge(values.tensors[i]);
  }
  const auto node = new_node<Replay>(std::move(edges));
  variable_list results = call->forward->run(values);
  node->call = call;
  node->scalars = std::move(values.scalars);
  for (size_t i = 0; i < outputs; ++i) {
    // An output that is listed twice becomes two tensors, so that each gets its own gradient.
    if (results[i].grad_fn()) results[i] = results[i].tensor_data();
    torch::autograd::impl::set_gradient_edge(results[i], {node, node->add_input_metadata(results[i])});
  }
  node->saved.reserve(results.size() - outputs);
  for (const at::Tensor& tensor : std::span(results).subspan(outputs)) {
    const auto is_it = [&](const at::Tensor& output) { return output.is_same(tensor); };
    node->saved.emplace_back(tensor, std::ranges::any_of(std::span(results).first(outputs), is_it));
  }
  announce(node);
  results.resize(outputs);
  return results;
}

}  // namespace fusedopt
