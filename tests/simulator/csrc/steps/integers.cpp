// Integer arithmetic, logic and bit fields.
#include "steps.hpp"

namespace {

template <class T> constexpr u32 kBits = 8 * sizeof(T);

template <class T> T extract_field(u64 value, u64 given_start, u64 given_length) {
  const u32 start = std::min<u32>(u8(given_start), kBits<T> - std::is_signed_v<T>);
  const u32 length = std::min<u32>(u8(given_length), kBits<T> - start);
  return length ? T(T(value << (kBits<T> - start - length)) >> (kBits<T> - length)) : T(0);
}

template <class T> u64 insert_field(u64 field, u64 value, u64 start, u64 length) {
  const u64 ones = u8(length) >= 64 ? ~0ull : (1ull << u8(length)) - 1;
  const u64 mask = u8(start) >= kBits<T> ? 0 : ones << u8(start);
  return (value & ~mask) | (field << (start & 63) & mask);
}

// The instructions whose result depends on the type's size or sign.
template <class T> Step typed_step(const Instruction& op) {
  using Unsigned = std::make_unsigned_t<T>;
  using Wide =
      std::conditional_t<sizeof(T) == 8,
                         std::conditional_t<std::is_signed_v<T>, __int128, unsigned __int128>,
                         std::conditional_t<std::is_signed_v<T>, int64_t, u64>>;
  if (op.is("mul") || op.is("mad")) {
    const u64 addend_mask = op.is("mad") ? ~0ull : 0;
    if (op.has("hi")) {
      return each_lane(op, [=](u64 a, u64 b, u64 c) {
        return u64(Wide(T(a)) * T(b) >> kBits<T>) + (c & addend_mask);
      });
    }
    return each_lane(
        op, [=](u64 a, u64 b, u64 c) { return u64(T(a)) * u64(T(b)) + (c & addend_mask); });
  }
  if (op.is("div")) return each_lane<T>(op, [](T a, T b) { return b ? T(Wide(a) / b) : T(-1); });
  if (op.is("rem")) return each_lane<T>(op, [](T a, T b) { return b ? T(Wide(a) % b) : a; });
  if (op.is("abs")) return each_lane(op, [](u64 a) { return T(a) < 0 ? -a : a; });
  if (op.is("min")) return each_lane<T>(op, [](T a, T b) { return std::min(a, b); });
  if (op.is("max")) return each_lane<T>(op, [](T a, T b) { return std::max(a, b); });
  if (op.is("shl"))
    return each_lane(op, [](u64 a, u64 by) { return u32(by) < kBits<T> ? a << u32(by) : 0; });
  if (op.is("shr")) {
    return each_lane(op, [](u64 a, u64 by) {
      return u32(by) < kBits<T> ? T(T(a) >> u32(by)) : T(T(a) < 0 ? -1 : 0);
    });
  }
  if (op.is("popc")) return each_lane(op, [](u64 a) { return std::popcount(Unsigned(a)); });
  if (op.is("clz")) return each_lane(op, [](u64 a) { return std::countl_zero(Unsigned(a)); });
  if (op.is("bfe"))
    return each_lane(op, [](u64 a, u64 b, u64 c) { return extract_field<T>(a, b, c); });
  if (op.is("bfi"))
    return each_lane(op, [](u64 a, u64 b, u64 c, u64 d) { return insert_field<T>(a, b, c, d); });
  return nullptr;
}

// The 32-bit additions that read or write the carry flag, as sin and cos have them.
Step with_carry(const Instruction& op) {
  if (!op.has("u32") || op.name.starts_with("sub")) return nullptr;
  const bool multiplies = op.name.starts_with("mad");
  const bool reads = op.name.ends_with("c"), writes = op.has("cc");
  const int shift = op.has("hi") ? 32 : 0;
  const int result = op.operands[0].reg, a = op.operands[1].reg, b = op.operands[2].reg;
  const int addend = op.operands.back().reg;
  return [=](Warp& warp, Mask active) {
    for (int lane : LanesOf{active}) {
      u64 sum = u32(warp.at(a)[lane]);
      if (multiplies) sum = u32(sum * u32(warp.at(b)[lane]) >> shift);
      sum += u64(u32(warp.at(addend)[lane])) + (reads & warp.carry >> lane);
      warp.at(result)[lane] = sum;
      if (writes) warp.carry = (warp.carry & ~(1u << lane)) | Mask(sum >> 32) << lane;
    }
  };
}

// Any function of three bits, given by its truth table.
u64 look_up_bits(u64 a, u64 b, u64 c, u64 table) {
  u64 result = 0;
  for (int row = 0; row < 8; ++row) {
    const u64 matching = (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
    result |= matching & -(table >> row & 1);
  }
  return result;
}

// Each nibble of `choices` picks one of eight bytes, and its top bit spreads that byte's sign.
u64 permute_bytes(u64 low, u64 high, u64 choices) {
  u64 result = 0;
  for (u64 place = 0; place < 4; ++place) {
    const u64 choice = choices >> 4 * place;
    const u64 byte = (high << 32 | u32(low)) >> 8 * (choice & 7) & 255;
    result |= (choice & 8 ? (byte >> 7) * 255 : byte) << 8 * place;
  }
  return result;
}

Step funnel_shift(const Instruction& op) {
  const bool left = op.has("l"), clamps = op.has("clamp");
  return each_lane(op, [=](u64 low, u64 high, u64 distance) {
    const u64 both = high << 32 | u32(low);
    const u64 by = clamps ? std::min(u32(distance), 32u) : distance & 31;
    return left ? both << by >> 32 : both >> by;
  });
}

}  // namespace

Step integer_step(const Instruction& op, const std::string& type) {
  if (op.is("and")) return each_lane(op, [](u64 a, u64 b) { return a & b; });
  if (op.is("or")) return each_lane(op, [](u64 a, u64 b) { return a | b; });
  if (op.is("xor")) return each_lane(op, [](u64 a, u64 b) { return a ^ b; });
  if (op.is("not")) return each_lane(op, [](u64 a) { return ~a; });
  if (op.has("cc") || op.is("addc") || op.is("madc")) return with_carry(op);
  if (op.is("add") && type.ends_with("16x2")) {
    return each_lane(op, [](u64 a, u64 b) { return u16(a + b) | ((a >> 16) + (b >> 16)) << 16; });
  }
  if (type.ends_with("x2") || type == "pred" || op.has("sat") || op.has("relu")) return nullptr;
  if (op.is("add")) return each_lane(op, [](u64 a, u64 b) { return a + b; });
  if (op.is("sub")) return each_lane(op, [](u64 a, u64 b) { return a - b; });
  if (op.is("neg")) return each_lane(op, [](u64 a) { return -a; });
  if (op.is("shf")) return funnel_shift(op);
  if (op.is("lop3"))
    return each_lane(op,
                     [](u64 a, u64 b, u64 c, u64 table) { return look_up_bits(a, b, c, table); });
  if (op.is("prmt") && op.modifiers.size() == 1)
    return each_lane(op, [](u64 a, u64 b, u64 c) { return permute_bytes(a, b, c); });
  return by_integer_type(type, [&]<class T>(T) -> Step {
    if constexpr (sizeof(T) > 1)
      return typed_step<T>(op);
    else
      return nullptr;
  });
}
