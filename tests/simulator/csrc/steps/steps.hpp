// What the files of instructions share. Each of their functions turns an instruction into the
// `Step` that runs it, or into null if that form is not simulated.
#pragma once
#include <cfenv>
#include <cmath>
#include <limits>

#include "../ptx/grid.hpp"

Step float_step(const Instruction& op, const std::string& type);
Step mixed_precision_step(const Instruction& op, bool brain);
Step integer_step(const Instruction& op, const std::string& type);
Step comparison(const Instruction& op, const std::string& type);
Step conversion(const Instruction& op, const std::string& to, const std::string& from);
Step move(const Instruction& op, const std::string& type);
Step memory_step(const Instruction& op, const std::string& type);
Step warp_step(const Instruction& op, const std::string& type);

// The function of two values that an atomic or a warp's reduction names.
std::function<u64(u64, u64)> combiner(const Instruction& op, const std::string& type);

// Makes a step round as its instruction says.
Step with_rounding(const Instruction& op, Step step);

inline void do_nothing(Warp&, Mask) {}
inline bool is_real(const std::string& type) { return type[0] == 'f' || type.starts_with("bf"); }

template <class T> T as(u64 bits) {
  if constexpr (std::is_same_v<T, float>)
    return std::bit_cast<float>(u32(bits));
  else if constexpr (std::is_same_v<T, double>)
    return std::bit_cast<double>(bits);
  else
    return T(bits);
}

inline u64 bits_of(float x) { return x != x ? 0x7fffffff : std::bit_cast<u32>(x); }  // a GPU's NaN
inline u64 bits_of(double x) { return std::bit_cast<u64>(x); }
template <class T> u64 bits_of(T x) { return u64(x); }

// The 16-bit types: bf16 if `brain`, and otherwise fp16.
inline float from_half(u64 bits, bool brain) {
  return brain ? as<float>(bits << 16) : float(std::bit_cast<_Float16>(u16(bits)));
}

inline u64 to_half(float x, bool brain, bool toward_zero = false) {
  if (x != x) return 0x7fff;
  const u32 bits = std::bit_cast<u32>(x);
  if (brain) return (toward_zero ? bits : bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // ties to even
  const u16 nearest = std::bit_cast<u16>(_Float16(x));
  return nearest - (toward_zero && std::fabs(from_half(nearest, false)) > std::fabs(x));
}

template <class T> T flush_denormal(T x) {
  return std::fabs(x) < std::numeric_limits<T>::min() ? std::copysign(T(0), x) : x;
}

template <class T> T saturate(T x) { return x > 0 ? (x < 1 ? x : 1) : 0; }

void blend_some(u64* target, const Lanes& values, Mask active);

inline void blend(u64* target, const Lanes& values, Mask active) {
  if (active == ~0u)
    memcpy(target, values.at, sizeof values);
  else
    blend_some(target, values, active);
}

// In every lane, the first operand becomes `function` of the next one to four, read as T.
// The last operand fills in for any that the instruction lacks.
template <class T = u64, class Function> Step each_lane(const Instruction& op, Function function) {
  std::array<int, 5> regs;
  for (size_t n = 0; n < regs.size(); ++n)
    regs[n] = op.operands[std::min(n, op.operands.size() - 1)].reg;
  return [=](Warp& warp, Mask active) {
    const u64 *first = warp.at(regs[1]), *second = warp.at(regs[2]);
    const u64 *third = warp.at(regs[3]), *fourth = warp.at(regs[4]);
    Lanes out;
    for (int lane = 0; lane < kLanes; ++lane) {
      const T a = as<T>(first[lane]), b = as<T>(second[lane]), c = as<T>(third[lane]);
      if constexpr (std::is_invocable_v<Function, T>)
        out.at[lane] = bits_of(function(a));
      else if constexpr (std::is_invocable_v<Function, T, T>)
        out.at[lane] = bits_of(function(a, b));
      else if constexpr (std::is_invocable_v<Function, T, T, T>)
        out.at[lane] = bits_of(function(a, b, c));
      else
        out.at[lane] = bits_of(function(a, b, c, as<T>(fourth[lane])));
    }
    blend(warp.at(regs[0]), out, active);
  };
}

// Calls `make` with a value of the C++ type that matches a PTX type's size and sign.
template <class Make> Step by_integer_type(const std::string& type, Make make) {
  const bool is_signed = type[0] == 's';
  switch (type_bytes(type)) {
    case 1: return is_signed ? make(int8_t()) : make(u8());
    case 2: return is_signed ? make(int16_t()) : make(u16());
    case 4: return is_signed ? make(int32_t()) : make(u32());
    default: return is_signed ? make(int64_t()) : make(u64());
  }
}
