// Hands each instruction to the file that knows its family.
#include "steps.hpp"

// Apart, so that the hundreds of steps do not each hold a copy.
[[gnu::noinline]] void blend_some(u64* target, const Lanes& values, Mask active) {
  for (u64 lane = 0; lane < kLanes; ++lane)
    target[lane] = u64(active) >> lane & 1 ? values.at[lane] : target[lane];
}

static bool is_any(const Instruction& op, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (op.is(name)) return true;
  }
  return false;
}

static Step step_of(const Instruction& op) {
  std::vector<std::string> types;
  for (const std::string& word : op.modifiers) {
    if (type_bytes(word) || word == "pred") types.push_back(word);
  }
  const std::string type = types.empty() ? "b32" : types.back();
  if (is_any(op, {"fence", "membar", "griddepcontrol", "nanosleep", "createpolicy", "prefetch"}))
    return do_nothing;
  if (is_any(op, {"bar", "barrier"})) return op.has("sync") ? Step(do_nothing) : nullptr;
  if (is_any(op, {"ld", "st", "atom", "red", "cp", "cvta", "ldmatrix", "stmatrix", "pass",
                  "receive", "trap"})) {
    return memory_step(op, type);
  }
  if (is_any(op, {"shfl", "vote", "redux", "activemask"})) return warp_step(op, type);
  if (op.is("mov")) return move(op, type);
  if (op.is("cvt")) return types.size() == 2 ? conversion(op, types[0], types[1]) : nullptr;
  if (is_any(op, {"setp", "testp"}) || (op.is("set") && types[0] == "u32"))
    return comparison(op, type);
  if (op.is("selp")) return each_lane(op, [](u64 a, u64 b, u64 c) { return c & 1 ? a : b; });
  if (types.size() > 1) {
    const bool mixed = types[0] == "f32" && (type == "f16" || type == "bf16");
    return mixed ? mixed_precision_step(op, type == "bf16") : nullptr;
  }
  return is_real(type) ? float_step(op, type) : integer_step(op, type);
}

void decode(Instruction& op) {
  op.run = step_of(op);
  if (!op.run) {
    op.run = [](Warp&, Mask) {
      throw Fault(Fault::Kind::unsupported, "the simulator lacks the instruction");
    };
  } else if (is_any(op, {"bar", "barrier"})) {
    op.flow = op.has("warp") ? Flow::collective : Flow::barrier;
  } else if (is_any(op, {"shfl", "vote", "redux", "ldmatrix", "stmatrix"})) {
    op.flow = Flow::collective;
  }
}
