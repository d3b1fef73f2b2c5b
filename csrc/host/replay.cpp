// The layers' host module: what Python calls of plan.h, node.h and tape.h.
#include "node.h"
#include "tape.h"

namespace fusedopt {

// Calls `run` on the inputs without the GIL, since a launch blocks when the GPU's queue is full.
static PyObject* launching(PyObject* inputs, const auto& run) {
  HANDLE_TH_ERRORS
  Values values(py::reinterpret_borrow<py::object>(inputs));
  variable_list results;
  {
    const py::gil_scoped_release no_gil;
    results = run(values);
  }
  return list_of(results);
  END_HANDLE_TH_ERRORS
}

// These two run for every layer, and pybind11 would take longer to reach them than they take.
static PyMethodDef layout_key_method = {"layout_key", layout_key, METH_O, nullptr};
static PyMethodDef call_method = {
    "call",
    [](PyObject* self, PyObject* inputs) {
      const auto& call = *static_cast<std::shared_ptr<Call>*>(PyCapsule_GetPointer(self, nullptr));
      return launching(inputs, [&](Values& values) {
        values.tensors.emplace_back();  // no seed, so the plan draws one
        return forward(call, values);
      });
    },
    METH_O, nullptr};

// The function from a call's inputs to its outputs. `owner` records the backward plans.
static py::object entry(std::shared_ptr<Plan> plan, py::object owner) {
  using Held = std::shared_ptr<Call>;
  const py::capsule call(new Held(std::make_shared<Call>(std::move(plan), std::move(owner))),
                         [](void* held) { delete static_cast<Held*>(held); });
  return steal(PyCFunction_New(&call_method, call.ptr()));
}

static py::object run(const Plan& plan, py::handle inputs) {
  return steal(launching(inputs.ptr(), [&](Values& values) { return plan.run(values); }));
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
  module.attr("layout_key") = steal(PyCFunction_New(&layout_key_method, nullptr));
  module.def("entry", &entry);
  module.def("quicken_tape", &tape::quicken);
  py::class_<Plan, std::shared_ptr<Plan>>(module, "Plan", py::module_local())
      .def(py::init<const py::tuple&, const py::list&, c10::Device, uintptr_t>())
      .def_readonly("outputs", &Plan::outputs)
      .def("resized", &Plan::resized)
      .def("run", &run);
}
