// Describes a call's tensors: as the key of its plan, and as the specs that record one.
#pragma once
#include <torch/csrc/autograd/python_variable.h>

#include <bit>
#include <utility>

#include "fields.h"

namespace fusedopt {

using torch::autograd::variable_list;
using Sizes = c10::SmallVector<int64_t, 6>;
using Key = c10::SmallVector<int64_t, 96>;

constexpr size_t kSpareSlots = 8;  // room for a plan's buffers after its inputs

static py::object steal(PyObject* made) {
  if (!made) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(made);
}

static PyObject* list_of(const variable_list& tensors) {
  py::list list(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    PyList_SET_ITEM(list.ptr(), i, steal(THPVariable_Wrap(tensors[i])).release().ptr());
  }
  return list.release().ptr();
}

// As `at::autocast::is_autocast_enabled`, whose header declares all of torch's operators.
static bool autocasts(c10::DispatchKey key) { return !c10::impl::tls_is_dispatch_key_excluded(key); }

static bool is_number(py::handle value) {
  return PyFloat_CheckExact(value.ptr()) || PyLong_CheckExact(value.ptr());
}

// An operator's inputs. `tensors` keeps every position, and is undefined at a None or a number.
struct Values {
  variable_list tensors;
  std::vector<double> scalars;

  explicit Values(variable_list given, std::vector<double> floats)
      : tensors(std::move(given)), scalars(std::move(floats)) {}

  explicit Values(const py::tuple& inputs) {
    tensors.reserve(inputs.size() + kSpareSlots);
    for (py::handle value : inputs) {
      if (is_number(value)) {
        scalars.push_back(value.cast<double>());
      } else if (!value.is_none()) {
        TORCH_CHECK_TYPE(THPVariable_Check(value.ptr()), "expected a tensor, a number or None");
        tensors.push_back(THPVariable_Unpack(value.ptr()));
        continue;
      }
      tensors.emplace_back();
    }
  }
};

static Sizes sizes_of(const py::tuple& numbers) {
  Sizes sizes;
  for (py::handle number : numbers) sizes.push_back(integer(number));
  return sizes;
}

static at::ScalarType dtype_of(py::handle spec) {
  return FIELD(spec, dtype).cast<at::ScalarType>();
}

// The classes of fusedopt/runtime/replay/plan.py. They are never released.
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

// As `specs_of` in fusedopt/runtime/replay/record.py, only quicker.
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
    if (is_number(inputs[i])) specs[i] = scalar_class(scalars++);
  }
  return specs;
}

// Splits specs into what a template is made for, and the sizes and strides that it takes.
static py::tuple kinds_and_sizes(const py::list& specs) {
  std::string kinds;
  py::list sizes;
  for (py::handle spec : specs) {
    kinds += is_spec(spec) ? 't' : spec.is_none() ? '-' : 'n';
    if (!is_spec(spec)) continue;
    const py::tuple shape = FIELD(spec, shape), strides = FIELD(spec, strides);
    kinds += static_cast<char>(dtype_of(spec));
    kinds += static_cast<char>(FIELD(spec, aligned).ptr() == Py_True);
    kinds += static_cast<char>(shape.size());
    for (py::handle size : shape) sizes.append(size);
    for (py::handle stride : strides) sizes.append(stride);
  }
  return py::make_tuple(py::bytes(kinds), sizes);
}

// Whether a dispatch mode, a tracer or a torch.func transform expects to see every operator.
static bool intercepted() {
  using c10::DispatchKey;
  constexpr c10::DispatchKeySet keys({DispatchKey::Python, DispatchKey::Tracer,
                                      DispatchKey::FuncTorchDynamicLayerFrontMode,
                                      DispatchKey::Functionalize, DispatchKey::PreDispatch});
  return c10::impl::tls_local_dispatch_key_set().included_.has_any(keys);
}

// False if the tensor is more than the memory that it points to.
static bool holds_its_values(const at::Tensor& tensor) {
  const auto keys = tensor.key_set() - c10::autograd_dispatch_keyset_with_ADInplaceOrView -
                    c10::autocast_dispatch_keyset;
  return keys.highestFunctionalityKey() == c10::DispatchKey::Dense && !tensor.is_meta() &&
         !tensor._fw_grad(0).defined();
}

static PyObject* bytes_of(const Key& key) {
  return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(key.data()), key.size_in_bytes());
}

// The rank, the dtype and the device, in one integer.
static int64_t kind_of(const at::Tensor& tensor) {
  const c10::Device device = tensor.device();
  return tensor.dim() << 32 | int64_t(tensor.scalar_type()) << 24 | int64_t(device.type()) << 16 |
         uint16_t(device.index());
}

// Adds all that a plan may depend on. False unless the tensor `holds_its_values`.
static bool describe(const at::Tensor& tensor, Key& key) {
  if (!tensor.defined()) {
    key.push_back(-1);
    return true;
  }
  if (!holds_its_values(tensor)) return false;
  key.push_back(kind_of(tensor) << 1 | is_aligned(tensor));
  key.append(tensor.sizes().begin(), tensor.sizes().end());
  key.append(tensor.strides().begin(), tensor.strides().end());
  return true;
}

static PyObject* layout_key(PyObject* /*module*/, PyObject* inputs) {
  HANDLE_TH_ERRORS
  if (intercepted()) Py_RETURN_NONE;
  Key key;
  const bool grad_mode = at::GradMode::is_enabled();
  for (py::handle value : py::tuple(py::reinterpret_borrow<py::object>(inputs))) {
    if (value.is_none() || is_number(value)) {
      key.push_back(value.is_none() ? -1 : PyFloat_CheckExact(value.ptr()) ? -2 : -3);
    } else if (THPVariable_CheckExact(value.ptr()) && describe(THPVariable_Unpack(value.ptr()), key)) {
      key.push_back(grad_mode && THPVariable_Unpack(value.ptr()).requires_grad());
    } else {
      Py_RETURN_NONE;
    }
  }
  key.push_back(autocasts(c10::DispatchKey::AutocastCUDA));
  key.push_back(static_cast<int64_t>(c10::get_default_dtype_as_scalartype()));
  return bytes_of(key);
  END_HANDLE_TH_ERRORS
}

}  // namespace fusedopt
