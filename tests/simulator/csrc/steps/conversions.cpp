// Conversions between types, and moves that pack or unpack.
#include "steps.hpp"

namespace {

template <class T> Step from_integer(const Instruction& op, const std::string& to) {
  if (to == "f32") return with_rounding(op, each_lane<T>(op, [](T a) { return float(a); }));
  if (to == "f64") return with_rounding(op, each_lane<T>(op, [](T a) { return double(a); }));
  if (is_real(to))
    return each_lane<T>(op, [brain = to[0] == 'b'](T a) { return to_half(a, brain); });
  if (op.has("sat")) return nullptr;
  const int spare = 64 - 8 * type_bytes(to);
  if (to[0] == 's') return each_lane<T>(op, [=](T a) { return int64_t(u64(a) << spare) >> spare; });
  return each_lane<T>(op, [=](T a) { return u64(a) << spare >> spare; });
}

// Reads a value of any floating-point type, rounded to a whole number if the instruction says so.
struct RealReader {
  enum Whole { kNo, kNearest, kTowardZero, kDown, kUp } whole;
  int size;
  bool brain;
  bool flushes;

  RealReader(const Instruction& op, const std::string& type)
      : whole(op.has("rni")   ? kNearest
              : op.has("rzi") ? kTowardZero
              : op.has("rmi") ? kDown
              : op.has("rpi") ? kUp
                              : kNo),
        size(type_bytes(type)),
        brain(type[0] == 'b'),
        flushes(op.has("ftz")) {}

  [[gnu::noinline]] double operator()(u64 bits) const {
    const float single = size == 2 ? from_half(bits, brain) : as<float>(bits);
    const double x = size == 8 ? as<double>(bits) : flushes ? flush_denormal(single) : single;
    switch (whole) {
      case kNearest: return std::nearbyint(x);
      case kTowardZero: return std::trunc(x);
      case kDown: return std::floor(x);
      case kUp: return std::ceil(x);
      default: return x;
    }
  }
};

template <class T> T clamp_to(double x) {
  using Limits = std::numeric_limits<T>;
  if (x != x) return 0;
  return x <= double(Limits::min())   ? Limits::min()
         : x >= double(Limits::max()) ? Limits::max()
                                      : T(x);
}

// The conversions that every 16-bit kernel is full of get loops of their own.
template <bool kBrain> Step plain_half_conversion(const Instruction& op, const std::string& to) {
  if (to == "f32")
    return each_lane(
        op, [](u64 a) { return kBrain ? u64(u32(a << 16)) : bits_of(from_half(a, false)); });
  const bool toward_zero = op.has("rz");
  if (!to.ends_with("x2"))
    return each_lane<float>(op, [=](float a) { return to_half(a, kBrain, toward_zero); });
  return each_lane<float>(op, [=](float high, float low) {
    return to_half(high, kBrain, toward_zero) << 16 | to_half(low, kBrain, toward_zero);
  });
}

}  // namespace

Step conversion(const Instruction& op, const std::string& to, const std::string& from) {
  if (op.has("relu") || op.has("satfinite") || op.has("pack")) return nullptr;
  if (to.ends_with("x2") && from != "f32") return nullptr;
  if (!is_real(from))
    return by_integer_type(from, [&]<class T>(T) { return from_integer<T>(op, to); });
  const RealReader read(op, from);
  if (!is_real(to)) {
    return by_integer_type(
        to, [&]<class T>(T) { return each_lane(op, [=](u64 a) { return clamp_to<T>(read(a)); }); });
  }
  const bool saturates = op.has("sat"), brain = to[0] == 'b', toward_zero = op.has("rz");
  const bool widens = to == "f32" && read.size == 2;
  const bool narrows = from == "f32" && to != "f32" && to != "f64";
  if ((widens || narrows) && !read.whole && !saturates) {
    return brain || read.brain ? plain_half_conversion<true>(op, to)
                               : plain_half_conversion<false>(op, to);
  }
  const int size = type_bytes(to);
  const Step step = each_lane(op, [=](u64 a) {
    const double x = saturates ? saturate(read(a)) : read(a);
    if (size == 2) return to_half(x, brain, toward_zero);
    return size == 8 ? bits_of(x) : bits_of(read.flushes ? flush_denormal(float(x)) : float(x));
  });
  return size == 4 ? with_rounding(op, step) : step;
}

Step move(const Instruction& op, const std::string& type) {
  const std::vector<int> targets = op.operands[0].all(), sources = op.operands[1].all();
  if (targets.size() == 1 && sources.size() == 1) {
    return each_lane(op, [offset = op.operands[1].offset](u64 a) { return a + offset; });
  }
  if (targets.size() == sources.size() || type_bytes(type) > 8) return nullptr;
  const int width = 8 * type_bytes(type) / std::max(targets.size(), sources.size());
  const u64 kept = sources.size() > 1 ? (1ull << width) - 1 : ~0ull;
  return [=](Warp& warp, Mask active) {
    Lanes whole = {}, part;
    for (size_t n = 0; n < sources.size(); ++n) {
      const u64* values = warp.at(sources[n]);
      for (int lane = 0; lane < kLanes; ++lane)
        whole.at[lane] |= (values[lane] & kept) << n * width;
    }
    for (size_t n = 0; n < targets.size(); ++n) {
      for (int lane = 0; lane < kLanes; ++lane) part.at[lane] = whole.at[lane] >> n * width;
      blend(warp.at(targets[n]), part, active);
    }
  };
}
