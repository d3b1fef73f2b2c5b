// The instructions in which a warp's lanes exchange or combine values.
#include "steps.hpp"

std::function<u64(u64, u64)> combiner(const Instruction& op, const std::string& type) {
  const int spare = 64 - 8 * type_bytes(type);
  auto less = [=](u64 a, u64 b) {
    if (type == "f32") return as<float>(a) < as<float>(b);
    return type[0] == 's' ? int64_t(a << spare) < int64_t(b << spare) : a << spare < b << spare;
  };
  if (op.has("min") || op.has("max")) {
    // A NaN loses unless the instruction says that it spreads, so Triton pads a maximum with NaN.
    auto is_nan = [=](u64 a) { return type == "f32" && std::isnan(as<float>(a)); };
    return [=, least = op.has("min"), nan_spreads = op.has("NaN")](u64 a, u64 b) {
      if (is_nan(a) || is_nan(b)) return is_nan(a) == nan_spreads ? a : b;
      return less(a, b) == least ? a : b;
    };
  }
  if (op.has("and")) return std::bit_and<u64>();
  if (op.has("or")) return std::bit_or<u64>();
  if (op.has("xor")) return std::bit_xor<u64>();
  if (op.has("exch") || op.has("cas")) return [](u64, u64 b) { return b; };
  if (op.has("inc")) return [](u64 a, u64 b) { return u32(a) >= u32(b) ? 0 : a + 1; };
  if (type == "f32") return [](u64 a, u64 b) { return bits_of(as<float>(a) + as<float>(b)); };
  if (type == "f64") return [](u64 a, u64 b) { return bits_of(as<double>(a) + as<double>(b)); };
  if (!is_real(type)) return std::plus<u64>();
  auto add = [brain = type[0] == 'b'](u64 a, u64 b) {
    return to_half(from_half(a, brain) + from_half(b, brain), brain);
  };
  return [=](u64 a, u64 b) { return add(a, b) | add(a >> 16, b >> 16) << 16; };
}

namespace {

Step shuffle(const Instruction& op) {
  const bool up = op.has("up"), down = op.has("down"), butterfly = op.has("bfly");
  const std::vector<int> results = op.operands[0].all();
  const int value = op.operands[1].reg, distance = op.operands[2].reg, limits = op.operands[3].reg;
  return [=](Warp& warp, Mask active) {
    const u64 *values = warp.at(value), *distances = warp.at(distance), *bounds = warp.at(limits);
    Lanes out, in_range;
    for (int lane = 0; lane < kLanes; ++lane) {
      const int by = distances[lane] & 31, segment = bounds[lane] >> 8 & 31;
      const int last = (lane & segment) | (bounds[lane] & 31 & ~segment);
      int other = up          ? lane - by
                  : down      ? lane + by
                  : butterfly ? lane ^ by
                              : (lane & segment) | (by & ~segment);
      in_range.at[lane] = up ? other >= last : other <= last;
      if (!in_range.at[lane]) other = lane;
      out.at[lane] = active >> other & 1 ? values[other] : 0xffffffff;  // undefined on a GPU
    }
    blend(warp.at(results[0]), out, active);
    if (results.size() > 1) blend(warp.at(results[1]), in_range, active);
  };
}

// Each lane's result is a function of the active lanes in the group that it names.
Step over_group(const Instruction& op, std::function<u64(Warp&, Mask)> function) {
  const int result = op.operands[0].reg, members = op.operands.back().reg;
  return [=](Warp& warp, Mask active) {
    Lanes out;
    Mask group = 0;
    u64 value = 0;
    for (int lane : LanesOf{active}) {
      if (const Mask own = active & warp.at(members)[lane]; own != group)
        value = function(warp, group = own);
      out.at[lane] = value;
    }
    blend(warp.at(result), out, active);
  };
}

Step vote(const Instruction& op) {
  const Operand& predicate = op.operands[1];
  const bool ballot = op.has("ballot"), any = op.has("any");
  if (op.has("uni")) return nullptr;
  return over_group(op, [=](Warp& warp, Mask group) -> u64 {
    const Mask truths = warp.truths(predicate.reg);
    const Mask votes = (predicate.negated ? ~truths : truths) & group;
    return ballot ? votes : any ? votes != 0 : votes == group;
  });
}

Step reduce(const Instruction& op, const std::string& type) {
  return over_group(
      op, [value = op.operands[1].reg, combine = combiner(op, type)](Warp& warp, Mask group) {
        u64 total = warp.at(value)[std::countr_zero(group)];
        for (int lane : LanesOf{group & (group - 1)}) total = combine(total, warp.at(value)[lane]);
        return total;
      });
}

}  // namespace

Step warp_step(const Instruction& op, const std::string& type) {
  if (op.is("shfl")) return shuffle(op);
  if (op.is("vote")) return vote(op);
  if (op.is("redux")) return reduce(op, type);
  return [result = op.operands[0].reg](Warp& warp, Mask active) {
    for (int lane : LanesOf{active}) warp.at(result)[lane] = active;
  };
}
