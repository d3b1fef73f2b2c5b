// What a traced program defines and may call. Its two functions come last in the source.

// Works out one row's scalars in double and advances its scalar state. False skips the row.
#define PREPARE_ROW DEVICE bool prepare_row(const Word* row, const double* hyperparameters, Word* scalars)
// `terms` is the place of the slice's first element among the chunk's terms, which are CHUNK for each sum.
#define UPDATE_SLICE \
  template <int LANES, bool WHOLE> \
  DEVICE void update_slice(const Slice<LANES, WHOLE> slice, const Word* row, const Word* scalars, Word scratch, REAL* terms)
PREPARE_ROW;
UPDATE_SLICE;

// A row's first scalar is its gradient's address, or 0 if this step leaves the row alone.
DEVICE void prepare_at(Word index, const Word* rows, const double* arguments, const Word* grads, Word* all_scalars) {
  const Word* row = rows + index * ROW_WORDS;
  Word* scalars = all_scalars + index * SCALAR_WORDS;
  const Word grad = IDLE ? !grads[index] : grads[index];  // an IDLE program runs where there is no gradient
  scalars[0] = grad && prepare_row(row, arguments + row[HYPERPARAMETERS], scalars) ? grad : 0;
}

// Adds the terms of one PIECE of a chunk, unit by unit, into the partials that totals.cu reads. `thread` is one of `threads`.
DEVICE void store_partials(const Word* row, Word piece, const REAL* terms, int thread, int threads) {
  const Word base = piece * PIECE;
  if (base >= row[SIZE]) return;
  const int count = row[SIZE] - base < PIECE ? row[SIZE] - base : PIECE;
#pragma unroll
  for (int sum = 0; sum < SUMS; ++sum) {
    const bool per_unit = UNIT_SUMS >> sum & 1;
    const Word stride = per_unit ? row[UNIT_STRIDE] : row[SIZE], first = per_unit ? base / stride : 0;
    // The piece has `lead` elements of its first unit, and up to `length` of each later one.
    const Word rest = (first + 1) * stride - base;
    const int lead = rest < count ? rest : count, length = stride < count ? stride : count;
    const int team = ON_GPU && length >= 64 ? 32 : 1;  // a warp's five shuffles are not worth fewer terms
    const int turn = (thread + 32 * sum) % threads, member = turn & (team - 1);  // each sum starts at another warp
    REAL* partials = (REAL*)row[FIRST_SUM + sum] + piece + first;
    for (int unit = team > 1 ? turn / 32 : turn;; unit += team > 1 ? threads / 32 : threads) {
      const int start = unit ? lead + (unit - 1) * length : 0, end = lead + unit * length;
      if (start >= count) break;
      const REAL partial = team_sum(terms + sum * CHUNK + start, (end < count ? end : count) - start, member, team);
      if (member == 0) partials[unit] = partial;
    }
  }
}

// The operations of the traced language that are not C++ operators.
namespace op {
#if ON_GPU
typedef bool Truth;
DEVICE Truth truth(bool x) { return x; }
template <class T> DEVICE T where(Truth condition, T a, T b) { return condition ? a : b; }
#else  // GCC vectorizes masks, and gives up on loops that hold a bool
typedef int Truth;
DEVICE Truth truth(bool x) { return -(int)x; }
DEVICE int where(Truth condition, int a, int b) { return (a & condition) | (b & ~condition); }
DEVICE float where(Truth condition, float a, float b) { return __int_as_float(where(condition, __float_as_int(a), __float_as_int(b))); }
DEVICE double where(Truth condition, double a, double b) {
  return __longlong_as_double((__builtin_bit_cast(Word, a) & condition) | (__builtin_bit_cast(Word, b) & ~condition));
}
#endif
#if APPROXIMATE
#define APPROXIMATION(name, instruction) \
  DEVICE float name(float x) { float y; asm(instruction " %0, %1;" : "=f"(y) : "f"(x)); return y; }
// ".ftz" saves instructions by reading a subnormal number as zero, and a step is divided by a root.
APPROXIMATION(sqrt, "sqrt.approx.f32")
APPROXIMATION(normal_sqrt, "sqrt.approx.ftz.f32")
APPROXIMATION(normal_rsqrt, "rsqrt.approx.ftz.f32")
// Not "div.approx": a tiny eps is a subnormal divisor.
DEVICE float div(float a, float b) { float y; asm("div.full.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b)); return y; }
#else
DEVICE float sqrt(float x) { return sqrtf(x); }
DEVICE float div(float a, float b) { return a / b; }
DEVICE REAL normal_sqrt(REAL x) { return ::sqrt(x); }
DEVICE REAL normal_rsqrt(REAL x) { return 1 / ::sqrt(x); }
#endif
DEVICE double sqrt(double x) { return ::sqrt(x); }
DEVICE double div(double a, double b) { return a / b; }
DEVICE float fma(float a, float b, float c) { return fmaf(a, b, c); }
DEVICE double fma(double a, double b, double c) { return ::fma(a, b, c); }
DEVICE float exp(float x) { return expf(x); }
DEVICE double exp(double x) { return ::exp(x); }
DEVICE float log(float x) { return logf(x); }
DEVICE double log(double x) { return ::log(x); }
DEVICE float abs(float x) { return fabsf(x); }
DEVICE double abs(double x) { return ::fabs(x); }
template <class T> DEVICE T sign(T x) { return (T)(x > 0) - (T)(x < 0); }
// Unlike fmax and fmin, these keep a NaN.
template <class T> DEVICE T maximum(T a, T b) { return where(truth(a > b) | truth(a != a), a, b); }
template <class T> DEVICE T minimum(T a, T b) { return where(truth(a < b) | truth(a != a), a, b); }
DEVICE int maximum(int a, int b) { return a > b ? a : b; }
template <class T> DEVICE T lerp(T start, T end, T weight) {
  const Truth near_start = truth(weight < (T)0.5);
  return op::fma(where(near_start, weight, weight - 1), end - start, where(near_start, start, end));
}
DEVICE int bits(float x) { return __float_as_int(x); }
DEVICE float from_bits(int x) { return __int_as_float(x); }
DEVICE float round_float32(float x) { return x; }
DEVICE float round_float16(float x) { return half_to_float(float_to_half(x)); }
DEVICE float round_bfloat16(float x) {
  const unsigned pattern = where(truth(x != x), 0x7fc00000, bits(x));  // a GPU's NaN would carry into -0
  // Add just under half a unit, and one more if the kept half is odd, so that ties go to even.
  return from_bits((pattern + 0x7fff + (pattern >> 16 & 1)) & 0xffff0000);
}
}  // namespace op
