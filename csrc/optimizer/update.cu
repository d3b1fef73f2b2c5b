// One optimizer step over many tensors, in two launches. The arithmetic is a traced program's (program.cuh).
//
// `rows` is a table with one row for each tensor: its size, its first chunk and the addresses of its state.
// 1. `prepare` runs one thread for each tensor. It advances the step count, and works out in double what all
//    elements share, such as Adam's bias corrections. That goes to the tensor's `scalars`, behind the
//    gradient's address, which is 0 if the tensor has no gradient or the step is skipped.
// 2. `update` runs one block for each chunk of THREADS * WIDTH elements. `owners` gives each chunk's row.
//    A thread loads WIDTH neighbouring elements of the weight, the gradient and each moment, computes in
//    registers, and stores the results. So each byte is read once and written at most once.
// 3. A whole, aligned chunk uses 16-byte accesses. Any other takes a scalar path that gives the same bits.
// 4. A program with sums leaves each element's terms in shared memory. Warps add them into partial sums.

extern "C" __global__ void __launch_bounds__(THREADS)
prepare(const Word* rows, const double* arguments, const Word* grads, Word* all_scalars, Word count) {
  const Word index = (Word)blockIdx.x * THREADS + threadIdx.x;
  if (index < count) prepare_at(index, rows, arguments, grads, all_scalars);
}

extern "C" __global__ void __launch_bounds__(UPDATE_BOUNDS)
update(const Word* __restrict__ rows, const int* __restrict__ owners, const Word* __restrict__ all_scalars, Word scratch) {
#if SUMS
  __shared__ __align__(16) REAL terms[SUMS * CHUNK];
#else
  REAL* const terms = nullptr;
#endif
  const Word owner = owners[blockIdx.x];
  const Word* row = rows + owner * ROW_WORDS;
  const Word* scalars = all_scalars + owner * SCALAR_WORDS;
  const Word size = row[SIZE], chunk = blockIdx.x - row[FIRST_CHUNK], base = chunk * CHUNK;
  if (((ADDRESS_BITS & 15) == 0) & (base + CHUNK <= size) & (scalars[0] != 0)) {
    const int at = threadIdx.x * WIDTH;
    update_slice(Slice<WIDTH, true>{row, base + at, size}, row, scalars, scratch, terms + at);
  } else if (scalars[0]) {
    // One element at a time, which keeps this path from setting the kernel's register count.
    // All threads of a warp stay in the loop together, since block_max shuffles between them.
#pragma unroll 1
    for (int at = threadIdx.x; at < CHUNK && base + at / 32 * 32 < size; at += THREADS)
      update_slice(Slice<1, false>{row, base + at, size}, row, scalars, scratch, terms + at);
  } else {
    return;
  }
  if (SUMS) {
    __syncthreads();
    constexpr int PIECES = CHUNK / PIECE, SHARE = THREADS / PIECES;
    const int piece = threadIdx.x / SHARE;
    store_partials(row, chunk * PIECES + piece, terms + piece * PIECE, threadIdx.x % SHARE, SHARE);
  }
}
