// What CUDA gives the kernels' source, for a C++ compiler. No branches, so that loops vectorize.
#include <math.h>

#define __device__
#define __forceinline__ inline __attribute__((always_inline))
#define BUILTIN static __forceinline__

BUILTIN int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
BUILTIN float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
BUILTIN double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }

// fp16 has 13 fewer mantissa bits than fp32, and an exponent bias that is 112 less. Its top exponent (infinity
// and NaN) moves by 224, to fp32's. A subnormal fp16 number counts units of 2^-24.
BUILTIN float half_to_float(unsigned short half) {
  const int magnitude = half & 0x7fff, exponent_gap = magnitude >= 0x7c00 ? 224 : 112;
  const int normal = (magnitude << 13) + (exponent_gap << 23), subnormal = __float_as_int(magnitude * 0x1p-24f);
  return __int_as_float((magnitude < 0x400 ? subnormal : normal) | (half & 0x8000u) << 16);
}

// Rounds to nearest, ties to even. Below 2^-14 (exponent 113) the result is subnormal: beside 0.5, fp32's own
// spacing is 2^-24, so adding 0.5 rounds it. 0x7c00 is infinity and 0x7e00 NaN.
BUILTIN unsigned short float_to_half(float x) {
  const unsigned pattern = __float_as_int(x), magnitude = pattern & 0x7fffffff;
  const unsigned normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const unsigned subnormal = __float_as_int(fabsf(x) + 0.5f) - 0x3f000000;
  const unsigned finite = magnitude < 113 << 23 ? subnormal : normal < 0x7c00 ? normal : 0x7c00;
  return (magnitude > 0x7f800000 ? 0x7e00 : finite) | (pattern >> 16 & 0x8000);
}
