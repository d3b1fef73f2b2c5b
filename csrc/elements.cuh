// Element types and memory accesses for the kernels. It includes no header, so NVRTC needs no
// toolkit. fusedopt/engine/cuda_backend.py defines the names in capitals and joins the files.

#define DEVICE __device__ __forceinline__
#define EACH_LANE _Pragma("unroll") for (int lane = 0; lane < LANES; ++lane)

typedef long long Word;  // sizes and offsets too: one tensor can pass 2^31 elements
struct BFloat16 { unsigned short bits; };
struct Float16 { unsigned short bits; };

#ifdef __CUDA_ARCH__  // the tests' CPU shim has its own
DEVICE float half_to_float(unsigned short x) { float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y; }
DEVICE unsigned short float_to_half(float x) { unsigned short y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y; }
DEVICE float approximate_sqrt(float x) { float y; asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }
DEVICE float approximate_div(float a, float b) { float y; asm("div.approx.ftz.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b)); return y; }
#endif

template <class T> DEVICE T widen(T x) { return x; }
DEVICE float widen(BFloat16 x) { return __int_as_float((unsigned)x.bits << 16); }
DEVICE float widen(Float16 x) { return half_to_float(x.bits); }

// Programs round a real before they store it, so these lose nothing.
template <class T, class Wide> DEVICE void narrow(T& out, Wide x) { out = x; }
DEVICE void narrow(BFloat16& out, REAL x) { out.bits = (unsigned)__float_as_int(x) >> 16; }
DEVICE void narrow(Float16& out, REAL x) { out.bits = float_to_half(x); }

template <class T> struct alignas(sizeof(T) * LANES < 16 ? sizeof(T) * LANES : 16) Pack { T at[LANES]; };

// One thread's LANES neighbouring elements of a row. WHOLE promises that all of them exist and
// that every address is a multiple of 16, which allows vector accesses.
template <bool WHOLE> struct Slice {
  const Word* row;
  Word start, size;

  DEVICE bool has(int lane) const { return WHOLE || start + lane < size; }

  template <class T> DEVICE Pack<T> load_element(const T* column) const {
    if (WHOLE) return *(const Pack<T>*)(column + start);
    Pack<T> pack;
    EACH_LANE pack.at[lane] = has(lane) ? column[start + lane] : T();
    return pack;
  }

  template <class T> DEVICE void store_element(T* column, const Pack<T>& pack) const {
    if (WHOLE) {
      *(Pack<T>*)(column + start) = pack;
    } else {
      EACH_LANE if (has(lane)) column[start + lane] = pack.at[lane];
    }
  }

  template <class T> DEVICE T load_block(const T* column) const {
    return has(0) ? column[(unsigned long long)start / BLOCK] : T();
  }

  template <class T, class Wide> DEVICE void store_block(T* column, Wide x) const {
    if (has(0) && (unsigned)start % BLOCK == 0) narrow(column[(unsigned long long)start / BLOCK], x);
  }

  template <class T> DEVICE Pack<T> load_unit(const T* column) const {
    const Word stride = row[UNIT_STRIDE], count = row[UNIT_COUNT];
    Word unit = start / stride % count, within = start % stride;
    Pack<T> pack;
    EACH_LANE {
      pack.at[lane] = column[unit];
      if (++within == stride) within = 0, unit = unit + 1 == count ? 0 : unit + 1;
    }
    return pack;
  }

  // Every thread of the warp must call this, also one that is past the end of the row.
  DEVICE int block_max(const int (&values)[LANES]) const {
    int top = -0x7fffffff - 1;
    EACH_LANE top = has(lane) && values[lane] > top ? values[lane] : top;
#pragma unroll
    for (int distance = 1; distance < BLOCK / LANES; distance *= 2) {
      const int other = __shfl_xor_sync(~0u, top, distance);
      top = other > top ? other : top;
    }
    return top;
  }
};
