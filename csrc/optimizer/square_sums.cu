// Each chunk's sum of squared gradients. No atomics, so the bits are the same on every run.

// Both forms add in the same order, so alignment changes no bit. Unscaling comes first: under a
// large loss scale the squares would overflow.
template <int LANES, bool WHOLE> DEVICE REAL thread_sum(const GRADIENT* grad, Word base, Word size, REAL unscale) {
  REAL sum = 0;
#pragma unroll 8
  for (int offset = 0; offset < CHUNK; offset += THREADS * LANES) {
    const Slice<LANES, WHOLE> slice{nullptr, base + offset + threadIdx.x * LANES, size};
    if (!slice.has(0)) break;
    const auto pack = slice.load_element(grad);
    EACH_LANE {
      const REAL x = widen(pack.at[lane]) * unscale;
      sum += x * x;
    }
  }
  return sum;
}

extern "C" __global__ void __launch_bounds__(THREADS)
square_sums(const Word* rows, const int* owners, const Word* grads, const double* grad_scale, double* sums, Word replicas) {
  const Word owner = owners[blockIdx.x];
  const Word* row = rows + owner * ROW_WORDS;
  const Word size = row[SIZE], base = (blockIdx.x - row[FIRST_CHUNK]) * CHUNK, address = grads[owner];
  const REAL unscale = 1 / (REAL)*grad_scale;
  REAL sum = 0;
  if (address && (address & 15) == 0 && base + CHUNK <= size)
    sum = thread_sum<WIDTH, true>((const GRADIENT*)address, base, size, unscale);
  else if (address)
    sum = thread_sum<WIDTH, false>((const GRADIENT*)address, base, size, unscale);
  const double total = block_sum(sum);
  if (threadIdx.x == 0) sums[blockIdx.x] = total / replicas;
}
