// Element types and memory accesses for the kernels. It includes no header, so NVRTC needs no
// toolkit. fusedopt/engine/backends/c_source.py defines the names in capitals and joins the files.

#define DEVICE __device__ __forceinline__
#define EACH_LANE _Pragma("unroll") for (int lane = 0; lane < LANES; ++lane)
// A block is the BLOCK elements that share an 8-bit header. A GPU thread holds part of one, a CPU thread several.
#define BLOCKS ((LANES + BLOCK - 1) / BLOCK)
#define EACH_BLOCK _Pragma("unroll") for (int block = 0; block < BLOCKS; ++block)
#define EACH_LANE_OF_BLOCK _Pragma("unroll") for (int at = 0, lane = block * BLOCK; at < LANES / BLOCKS; ++at, ++lane)

typedef long long Word;  // sizes and offsets too: one tensor can pass 2^31 elements
enum class BFloat16 : unsigned short {};  // bit patterns; as structs they would not vectorize on a CPU
enum class Float16 : unsigned short {};

#ifdef __CUDA_ARCH__
DEVICE float half_to_float(unsigned short x) { float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y; }
DEVICE unsigned short float_to_half(float x) { unsigned short y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y; }
#endif

template <class T> DEVICE T widen(T x) { return x; }
DEVICE float widen(BFloat16 x) { return __int_as_float((unsigned)x << 16); }
DEVICE float widen(Float16 x) { return half_to_float((unsigned short)x); }

// Programs round a real before they store it, so these lose nothing.
template <class T, class Wide> DEVICE void narrow(T& out, Wide x) { out = x; }
DEVICE void narrow(BFloat16& out, REAL x) { out = BFloat16((unsigned)__float_as_int(x) >> 16); }
DEVICE void narrow(Float16& out, REAL x) { out = Float16(float_to_half(x)); }

// GCC sizes a loop's vectors by its narrowest type, so a CPU widens bytes in a loop of their own.
template <class T> struct Holder { typedef T Type; };
#if !ON_GPU
template <> struct Holder<unsigned char> { typedef int Type; };
#endif
template <class T> using Held = typename Holder<T>::Type;

template <class T, int LANES>
struct alignas(!ON_GPU ? sizeof(T) : sizeof(T) * LANES < 16 ? sizeof(T) * LANES : 16) Pack { T at[LANES]; };

template <class T, int LANES> DEVICE void store_whole(T* target, const Pack<T, LANES>& pack) {
#ifdef __CUDA_ARCH__  // NVRTC splits a plain assignment into 4-byte stores
  if constexpr (sizeof pack % 16 == 0) {
    unsigned words[sizeof pack / 4];
    memcpy(words, &pack, sizeof pack);
#pragma unroll
    for (int at = 0; at < sizeof pack / 4; at += 4)
      asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"((unsigned*)target + at), "r"(words[at]),
                   "r"(words[at + 1]), "r"(words[at + 2]), "r"(words[at + 3]) : "memory");
    return;
  }
#endif
  *(Pack<T, LANES>*)target = pack;
}

// One thread's LANES neighbouring elements of a row. WHOLE promises that all of them exist and
// on a GPU that every address is a multiple of 16, which allows vector accesses.
template <int LANES, bool WHOLE> struct Slice {
  const Word* row;
  Word start, size;

  DEVICE bool has(int lane) const { return WHOLE || start + lane < size; }

  template <class T> DEVICE Pack<Held<T>, LANES> load_element(const T* column) const {
#ifdef __CUDA_ARCH__  // or the compiler uses generic loads for an address that came from a table
    __builtin_assume(__isGlobal(column));
#endif
    if constexpr (WHOLE && sizeof(Held<T>) == sizeof(T)) return *(const Pack<T, LANES>*)(column + start);
    Pack<Held<T>, LANES> pack;
    EACH_LANE pack.at[lane] = has(lane) ? column[start + lane] : T();
    return pack;
  }

  template <class T> DEVICE void store_element(T* column, const Pack<Held<T>, LANES>& pack) const {
    if constexpr (WHOLE && sizeof(Held<T>) == sizeof(T)) {
      store_whole(column + start, pack);
    } else {
      EACH_LANE if (has(lane)) column[start + lane] = pack.at[lane];
    }
  }

  template <class T> DEVICE Pack<T, BLOCKS> load_block(const T* column) const {
    Pack<T, BLOCKS> pack;
    EACH_BLOCK pack.at[block] = has(block * BLOCK) ? column[(unsigned long long)start / BLOCK + block] : T();
    return pack;
  }

  template <class T> DEVICE void store_block(T* column, const Pack<T, BLOCKS>& pack) const {
    EACH_BLOCK if (has(block * BLOCK) && (unsigned)start % BLOCK == 0)
      column[(unsigned long long)start / BLOCK + block] = pack.at[block];
  }

  template <class T> DEVICE Pack<T, LANES> load_unit(const T* column) const {
    const Word stride = row[UNIT_STRIDE];
    Word unit = start / stride, within = start - unit * stride;
    Pack<T, LANES> pack;
    if (WHOLE && within + LANES <= stride) {
      EACH_LANE pack.at[lane] = column[unit];
      return pack;
    }
    EACH_LANE {
      pack.at[lane] = has(lane) ? column[unit] : T();
      if (++within == stride) within = 0, ++unit;
    }
    return pack;
  }

  // Every thread of the warp must call this, also one that is past the end of the row.
  DEVICE int block_max(const int (&values)[LANES], int block) const {
    int top = -0x7fffffff - 1;
    EACH_LANE_OF_BLOCK top = has(lane) && values[lane] > top ? values[lane] : top;
#if ON_GPU
#pragma unroll
    for (int distance = 1; distance < BLOCK / LANES; distance *= 2) {
      const int other = __shfl_xor_sync(~0u, top, distance);
      top = other > top ? other : top;
    }
#endif
    return top;
  }
};
