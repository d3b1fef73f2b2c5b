// The multi-tensor engine. It walks tensors and knows no arithmetic: see program.cuh.

extern "C" __global__ void __launch_bounds__(THREADS)
prepare(const Word* rows, const double* words, const Word* grads, Word* all_scalars, Word count) {
  const Word index = (Word)blockIdx.x * THREADS + threadIdx.x;
  if (index < count) prepare_at(index, rows, words, grads, all_scalars);
}

extern "C" __global__ void __launch_bounds__(THREADS)
update(const Word* __restrict__ rows, const int* __restrict__ owners, const Word* __restrict__ all_scalars) {
  const Word owner = owners[blockIdx.x];
  const Word* row = rows + owner * ROW_WORDS;
  const Word* scalars = all_scalars + owner * SCALAR_WORDS;
  const Word size = row[SIZE], base = (blockIdx.x - row[FIRST_CHUNK]) * (THREADS * WIDTH);
  if (((ADDRESS_BITS & 15) == 0) & (base + THREADS * WIDTH <= size) & (scalars[0] != 0)) {
    update_slice(Slice<WIDTH, true>{row, base + threadIdx.x * WIDTH, size}, row, scalars);
  } else if (scalars[0]) {
    // One element at a time, which keeps this path from setting the kernel's register count.
    // A warp leaves as a whole, for block_max.
#pragma unroll 1
    for (int at = threadIdx.x; at < THREADS * WIDTH && base + at / 32 * 32 < size; at += THREADS)
      update_slice(Slice<1, false>{row, base + at, size}, row, scalars);
  }
}
