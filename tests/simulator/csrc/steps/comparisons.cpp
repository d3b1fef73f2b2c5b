// Comparisons and tests, which set predicates.
#include "steps.hpp"

namespace {

enum Outcome { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };

// The outcomes that make a comparison true. A trailing "u" adds the unordered one.
u64 accepted_by(const std::string& name) {
  if (name == "nan") return kUnordered;
  if (name == "num") return kLess | kEqual | kGreater;
  if (name.size() == 3) return kUnordered | accepted_by(name.substr(0, 2));
  if (name == "eq") return kEqual;
  if (name == "ne") return kLess | kGreater;
  if (name == "lt" || name == "lo") return kLess;
  if (name == "le" || name == "ls") return kLess | kEqual;
  if (name == "gt" || name == "hi") return kGreater;
  if (name == "ge" || name == "hs") return kGreater | kEqual;
  throw std::runtime_error("unknown comparison " + name);
}

Step classify(const Instruction& op, bool wide) {
  const bool finite = op.has("finite"), infinite = op.has("infinite"), nan = op.has("notanumber");
  if (!finite && !infinite && !nan) return nullptr;
  return each_lane(op, [=](u64 a) {
    const double x = wide ? as<double>(a) : as<float>(a);
    return x != x ? nan : std::isinf(x) ? infinite : finite;
  });
}

}  // namespace

Step comparison(const Instruction& op, const std::string& type) {
  if (op.is("testp")) return classify(op, type == "f64");
  const std::vector<int> results = op.operands[0].all();
  if (op.operands.size() > 3 || (results.size() == 2) != type.ends_with("x2")) return nullptr;
  const u64 accepted = accepted_by(op.modifiers[0]), truth = op.is("set") ? ~0ull : 1;
  auto test = [=]<class T>(T a, T b) -> u64 {
    const u64 outcome = a < b ? kLess : a == b ? kEqual : a > b ? kGreater : kUnordered;
    return accepted & outcome ? truth : 0;
  };
  if (!is_real(type))
    return by_integer_type(type, [&]<class T>(T) { return each_lane<T>(op, test); });
  if (type == "f64") return each_lane<double>(op, test);
  if (type == "f32" && !op.has("ftz")) return each_lane<float>(op, test);
  if (type == "f32")
    return each_lane<float>(
        op, [=](float a, float b) { return test(flush_denormal(a), flush_denormal(b)); });
  auto compare_halves = [&, brain = type[0] == 'b'](int half) {
    Instruction one = op;
    one.operands[0].reg = results[half];
    return each_lane(one, [=](u64 a, u64 b) {
      return test(from_half(a >> 16 * half, brain), from_half(b >> 16 * half, brain));
    });
  };
  if (results.size() == 1) return compare_halves(0);
  return [low = compare_halves(0), high = compare_halves(1)](Warp& warp, Mask active) {
    low(warp, active);
    high(warp, active);
  };
}
