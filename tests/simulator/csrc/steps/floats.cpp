// Floating-point arithmetic.
#include "steps.hpp"

Step with_rounding(const Instruction& op, Step step) {
  if (!op.has("rz") && !op.has("rm") && !op.has("rp")) return step;
  const int mode = op.has("rz") ? FE_TOWARDZERO : op.has("rm") ? FE_DOWNWARD : FE_UPWARD;
  return [=](Warp& warp, Mask active) {
    fesetround(mode);
    step(warp, active);
    fesetround(FE_TONEAREST);
  };
}

namespace {

// A function of three numbers in the packed and 16-bit types. They are rare enough to share one
// loop, which keeps the build short.
Step narrow_floating(const Instruction& op, const std::string& type,
                     std::function<float(float, float, float)> function) {
  const bool flushes = op.has("ftz"), saturates = op.has("sat"), relu = op.has("relu");
  const bool pair = type.ends_with("x2"), brain = type[0] == 'b';
  if (type.starts_with("f32")) {
    auto single = [=](u64 a, u64 b, u64 c) {
      auto cut = [=](float x) { return flushes ? flush_denormal(x) : x; };
      const float x = cut(function(cut(as<float>(a)), cut(as<float>(b)), cut(as<float>(c))));
      return bits_of(saturates ? saturate(x) : x);
    };
    return with_rounding(op, each_lane(op, [=](u64 a, u64 b, u64 c) {
                           return single(a, b, c) |
                                  (pair ? single(a >> 32, b >> 32, c >> 32) << 32 : 0);
                         }));
  }
  auto half = [=](u64 a, u64 b, u64 c) {
    const float x = function(from_half(a, brain), from_half(b, brain), from_half(c, brain));
    return to_half(saturates ? saturate(x) : relu && x < 0 ? 0 : x, brain);
  };
  return each_lane(op, [=](u64 a, u64 b, u64 c) {
    return half(a, b, c) | (pair ? half(a >> 16, b >> 16, c >> 16) << 16 : 0);
  });
}

template <class Function>
Step floating(const Instruction& op, const std::string& type, Function function) {
  if (type == "f64") return with_rounding(op, each_lane<double>(op, function));
  if (type != "f32" || op.has("sat")) return narrow_floating(op, type, function);
  if (!op.has("ftz")) return with_rounding(op, each_lane<float>(op, function));
  return with_rounding(
      op, each_lane<float>(op, [=](float a, float b, float c) {
        return flush_denormal(function(flush_denormal(a), flush_denormal(b), flush_denormal(c)));
      }));
}

// The result of a minimum or maximum. A NaN loses, unless the instruction says that it spreads.
template <class T> T pick(T a, T b, bool first, bool nan_spreads) {
  if (a == a && b == b) return first ? a : b;
  return nan_spreads ? a + b : a != a ? b : a;
}

float coarse_tanh(float x) {
  return as<float>((bits_of(std::tanh(x)) + 0x800) & ~0xfffull);  // the hardware gives 11 bits
}

}  // namespace

#define RULE(name, ...) \
  if (op.is(name))      \
  return floating(op, type, [=]<class T>(T a, T b, T c) -> T { return __VA_ARGS__; })

Step float_step(const Instruction& op, const std::string& type) {
  const bool nan_spreads = op.has("NaN"), approximate = op.has("approx");
  auto least = [=](auto a, auto b) { return pick(a, b, a < b, nan_spreads); };
  auto most = [=](auto a, auto b) { return pick(a, b, a > b, nan_spreads); };
  RULE("add", a + b);
  RULE("sub", a - b);
  RULE("mul", a * b);
  RULE("neg", -a);
  RULE("abs", std::fabs(a));
  RULE(op.is("mad") ? "mad" : "fma", std::fma(a, b, c));
  RULE("copysign", std::copysign(b, a));
  RULE("div", approximate ? a * flush_denormal(1 / b) : a / b);
  RULE("rcp", 1 / a);
  RULE("min", least(least(a, b), c));
  RULE("max", most(most(a, b), c));
  RULE("sqrt", std::sqrt(a));
  RULE("rsqrt", 1 / std::sqrt(a));
  RULE("ex2", std::exp2(a));
  RULE("lg2", std::log2(a));
  RULE("sin", std::sin(a));
  RULE("cos", std::cos(a));
  RULE("tanh", a != a ? a : coarse_tanh(a));
  return nullptr;
}

#undef RULE

// From sm_100 on: the last operand and the result are fp32, and the others have 16 bits.
Step mixed_precision_step(const Instruction& op, bool brain) {
  if (op.has("sat")) return nullptr;
  if (op.is("fma")) {
    return with_rounding(op, each_lane(op, [=](u64 a, u64 b, u64 c) {
                           return std::fma(from_half(a, brain), from_half(b, brain), as<float>(c));
                         }));
  }
  if (!op.is("add") && !op.is("sub")) return nullptr;
  const float sign = op.is("add") ? 1 : -1;
  return with_rounding(
      op, each_lane(op, [=](u64 a, u64 b) { return from_half(a, brain) + sign * as<float>(b); }));
}
