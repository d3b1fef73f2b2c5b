// The allocations and kernel launches that fusedopt/runtime/replay/plan.py recorded, ready to repeat.
// It includes no CUDA header: Python hands over the driver's entry points.
#pragma once
#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>

#include "layouts.h"

namespace fusedopt {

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

static int64_t float_bits(double value) { return std::bit_cast<uint32_t>(static_cast<float>(value)); }

struct Buffer {
  static constexpr int kEmpty = -1, kRandom = -2;
  static constexpr int64_t kSeeds = int64_t{1} << 62;
  int slot;
  Sizes shape, strides;
  at::ScalarType dtype;
  // If not negative, the slot that it copies: an input before the launches, or a buffer after them.
  int source;
  bool is_scratch = false;  // only the launches see it, so it needs memory but no tensor

  explicit Buffer(py::handle spec)
      : slot(integer(FIELD(spec, slot))),
        shape(sizes_of(FIELD(spec, shape))),
        strides(sizes_of(FIELD(spec, strides))),
        dtype(dtype_of(spec)),
        source(integer(FIELD(spec, source))) {}

  size_t bytes() const { return at::detail::computeStorageNbytes(shape, strides, c10::elementSize(dtype)); }

  // On the current device. `at::empty_strided` would dispatch and set the device for each buffer.
  at::Tensor allocate(c10::Allocator* allocator, const variable_list& slots, int inputs) const {
    const c10::DispatchKeySet cuda(c10::DispatchKey::CUDA);
    at::Tensor tensor = at::detail::empty_strided_generic(shape, strides, allocator, cuda, dtype);
    if (0 <= source && source < inputs) tensor.copy_(slots.at(source));
    // Drawn by a torch operator, so manual_seed, checkpointing and graph replay all hold.
    if (source == kRandom) tensor.random_(kSeeds);
    return tensor;
  }
};

using Addresses = c10::SmallVector<void*, 32>;  // of each slot

struct Argument {
  enum Kind { kConstant, kTensor, kScalar } kind;
  int64_t value;  // the bits, the slot or the scalar's index

  static Argument from(py::handle value) {
    if (PyLong_Check(value.ptr())) return {kConstant, integer(value)};
    if (PyFloat_Check(value.ptr())) return {kConstant, float_bits(value.cast<double>())};
    if (is_spec(value)) return {kTensor, integer(FIELD(value, slot))};
    return {kScalar, integer(FIELD(value, index))};
  }

  int64_t bits(const Values& values, const Addresses& addresses) const {
    if (kind == kConstant) return value;
    if (kind == kScalar) return float_bits(values.scalars.at(value));
    return reinterpret_cast<int64_t>(addresses.at(value));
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

  void run(const Values& values, const Addresses& addresses, void* stream) const {
    // The driver reads as many bytes as each parameter has, and the low ones come first.
    static_assert(std::endian::native == std::endian::little);
    c10::SmallVector<int64_t, 32> words;
    for (const Argument& argument : arguments) words.push_back(argument.bits(values, addresses));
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
      : outputs(integer(plan[4])),
        results_(sizes_of(plan[2])),
        mutated_(sizes_of(plan[3])),
        device_(device),
        allocator_(at::empty({0}, at::TensorOptions(device)).storage().allocator()),
        context_(reinterpret_cast<void*>(context)) {
    const py::list buffers = plan[0], launches = plan[1];
    buffers_.reserve(buffers.size());
    for (py::handle spec : buffers) buffers_.emplace_back(spec);
    for (Buffer& buffer : buffers_) {
      const auto copies_it = [&](const Buffer& other) { return other.source == buffer.slot; };
      buffer.is_scratch = buffer.source == Buffer::kEmpty && std::ranges::none_of(buffers_, copies_it) &&
                          std::ranges::count(results_, buffer.slot) == 0;
    }
    for (size_t i = 0; i < launches.size(); ++i) launches_.emplace_back(launches[i], handles[i]);
  }

  // A copy with these values in its holes. See fusedopt/runtime/replay/templates.py.
  std::shared_ptr<Plan> resized(const py::tuple& given) const {
    const Sizes values = sizes_of(given);
    const auto fill = [&](int64_t& number) {
      if (kHole <= number && number < kHole + std::ssize(values)) number = values[number - kHole];
    };
    auto plan = std::make_shared<Plan>(*this);
    for (Buffer& buffer : plan->buffers_) {
      for (int64_t& size : buffer.shape) fill(size);
      for (int64_t& stride : buffer.strides) fill(stride);
    }
    for (Launch& launch : plan->launches_) {
      for (int64_t& size : launch.grid) fill(size);
      for (Argument& argument : launch.arguments) fill(argument.value);
    }
    return plan;
  }

  // The buffers are appended to `values`.
  variable_list run(Values& values) const {
    const c10::DeviceGuard on_device(device_);
    variable_list& slots = values.tensors;
    for (const at::Tensor& tensor : slots) {  // a saved weight may have moved since forward
      TORCH_CHECK(!tensor.defined() || tensor.device() == device_, "Expected all tensors to be on ",
                  device_, ", but found one on ", tensor.device());
    }
    for (int64_t slot : mutated_) torch::autograd::impl::bump_version(slots.at(slot));
    const at::AutoDispatchBelowADInplaceOrView without_autograd;
    const int inputs = slots.size();
    Addresses addresses;
    for (const at::Tensor& tensor : slots) addresses.push_back(tensor.defined() ? tensor.data_ptr() : nullptr);
    c10::SmallVector<at::DataPtr, 4> scratch;
    for (const Buffer& buffer : buffers_) {
      if (buffer.is_scratch) {
        slots.emplace_back();
        addresses.push_back(scratch.emplace_back(allocator_->allocate(buffer.bytes())).get());
      } else {
        addresses.push_back(slots.emplace_back(buffer.allocate(allocator_, slots, inputs)).data_ptr());
      }
    }
    const ContextGuard in_context(context_);
    void* stream = nullptr;
    check(driver.get_stream(device_.index(), &stream), "finding the current stream");
    for (const Launch& launch : launches_) launch.run(values, addresses, stream);
    for (size_t i = 0; i < buffers_.size(); ++i) {
      if (buffers_[i].source >= inputs) slots[inputs + i].copy_(slots.at(buffers_[i].source));
    }
    variable_list results;
    results.reserve(results_.size());
    for (int64_t slot : results_) results.push_back(slot < 0 ? at::Tensor() : slots.at(slot));
    return results;
  }

  const size_t outputs;  // how many of the results are; the others are saved for backward

 private:
  static constexpr int64_t kHole = -(int64_t{1} << 62);
  std::vector<Buffer> buffers_;
  std::vector<Launch> launches_;
  Sizes results_, mutated_;
  c10::Device device_;
  c10::Allocator* allocator_;  // torch's for this device, also where a user has replaced it
  void* context_;
};

}  // namespace fusedopt
