// The multi-tensor engine. It walks tensors and knows no arithmetic: a traced program supplies
// the bodies of these two functions, after this file.

// Works out one row's scalars in double and advances its cells. False skips the row.
#define PREPARE_ROW DEVICE bool prepare_row(const Word* row, const double* hypers, Word* scalars)
#define UPDATE_SLICE \
  template <bool WHOLE> DEVICE void update_slice(const Slice<WHOLE> slice, const Word* row, const Word* scalars)
PREPARE_ROW;
UPDATE_SLICE;

// The operations of the traced language that are not C++ operators.
namespace op {
DEVICE float sqrt(float x) { return APPROXIMATE ? approximate_sqrt(x) : sqrtf(x); }
DEVICE double sqrt(double x) { return ::sqrt(x); }
DEVICE float div(float a, float b) { return APPROXIMATE ? approximate_div(a, b) : a / b; }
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
template <class T> DEVICE T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> DEVICE T minimum(T a, T b) { return a < b || a != a ? a : b; }
template <class T> DEVICE T lerp(T start, T end, T weight) {
  const bool near_start = weight < (T)0.5;
  return op::fma(near_start ? weight : weight - 1, end - start, near_start ? start : end);
}
DEVICE int bits(float x) { return __float_as_int(x); }
DEVICE float from_bits(int x) { return __int_as_float(x); }
DEVICE float round_float32(float x) { return x; }
DEVICE float round_float16(float x) { return half_to_float(float_to_half(x)); }
DEVICE float round_bfloat16(float x) {
  const unsigned pattern = x != x ? 0x7fc00000 : bits(x);  // a GPU's NaN would carry into -0
  return from_bits((pattern + 0x7fff + (pattern >> 16 & 1)) & 0xffff0000);
}
}  // namespace op

extern "C" __global__ void __launch_bounds__(THREADS)
prepare(const Word* rows, const double* words, const Word* grads, Word* all_scalars, Word count) {
  const Word index = (Word)blockIdx.x * THREADS + threadIdx.x;
  if (index >= count) return;
  const Word* row = rows + index * ROW_WORDS;
  Word* scalars = all_scalars + index * SCALAR_WORDS;
  const Word grad = grads[index];
  scalars[0] = grad && prepare_row(row, words + row[HYPERS], scalars) ? grad : 0;
}

extern "C" __global__ void __launch_bounds__(THREADS)
update(const Word* __restrict__ rows, const int* __restrict__ owners, const Word* __restrict__ all_scalars) {
  const Word owner = owners[blockIdx.x];
  const Word* row = rows + owner * ROW_WORDS;
  const Word* scalars = all_scalars + owner * SCALAR_WORDS;
  const Word size = row[SIZE], base = (blockIdx.x - row[FIRST_CHUNK]) * (THREADS * LANES);
  const Word start = base + threadIdx.x * LANES;
  if (((ADDRESS_BITS & 15) == 0) & (base + THREADS * LANES <= size) & (scalars[0] != 0))
    update_slice(Slice<true>{row, start, size}, row, scalars);
  else if (scalars[0] && base + threadIdx.x / 32 * 32 * LANES < size)  // whole warps, for block_max
    update_slice(Slice<false>{row, start, size}, row, scalars);
}
