// The multi-tensor engine for a CPU: the same tables and programs as update.cu and
// square_sums.cu, with a loop in place of a block's threads.

constexpr int LANES = WIDTH;

// Threads are torch's own: both use one OpenMP runtime. A few chunks are not worth waking them.
// Long runs of chunks measured faster than short ones, and chunks differ too much for equal shares.
#define EACH_CHUNK \
  _Pragma("omp parallel for num_threads(threads) schedule(guided, 4) if (chunks > 8)") \
  for (Word chunk = 0; chunk < chunks; ++chunk)

// Calls `visit` on each slice of one chunk of a row.
template <class Visit> DEVICE void each_slice(const Word* row, Word chunk, Visit visit) {
  const Word size = row[SIZE], base = (chunk - row[FIRST_CHUNK]) * CHUNK;
  const Word end = base + CHUNK < size ? base + CHUNK : size;
  Word start = base;
  for (; start + LANES <= end; start += LANES) visit(Slice<LANES, true>{row, start, size});
  if (start < end) visit(Slice<LANES, false>{row, start, size});
}

#ifdef GRADIENT
extern "C" void square_sums(int threads, Word chunks, const Word* rows, const int* owners, const Word* grads,
                            const double* grad_scale, double* sums, Word replicas) {
  const REAL unscale = 1 / *grad_scale;  // first: under a large loss scale the squares would overflow
  EACH_CHUNK {
    REAL lanes[LANES] = {};
    if (const GRADIENT* grad = (const GRADIENT*)grads[owners[chunk]])
      each_slice(rows + (Word)owners[chunk] * ROW_WORDS, chunk, [&](auto slice) {
        const auto pack = slice.load_element(grad);
        EACH_LANE lanes[lane] += (widen(pack.at[lane]) * unscale) * (widen(pack.at[lane]) * unscale);
      });
    double total = 0;
    EACH_LANE total += lanes[lane];
    sums[chunk] = total / replicas;
  }
}
#else
extern "C" void prepare(int, Word, const Word* rows, const double* arguments, const Word* grads, Word* scalars, Word count) {
  for (Word index = 0; index < count; ++index) prepare_at(index, rows, arguments, grads, scalars);
}

extern "C" void update(int threads, Word chunks, const Word* rows, const int* owners, const Word* all_scalars, Word scratch) {
  EACH_CHUNK {
    // Copies, which the compiler can see that no store changes.
    Word row[ROW_WORDS], scalars[SCALAR_WORDS];
    __builtin_memcpy(row, rows + (Word)owners[chunk] * ROW_WORDS, sizeof row);
    __builtin_memcpy(scalars, all_scalars + (Word)owners[chunk] * SCALAR_WORDS, sizeof scalars);
    if (!scalars[0]) continue;
    REAL terms[SUMS ? SUMS * CHUNK : 1];
    each_slice(row, chunk, [&](auto slice) { update_slice(slice, row, scalars, scratch, terms + (SUMS ? slice.start % CHUNK : 0)); });
    for (int at = 0; SUMS && at < CHUNK; at += PIECE)
      store_partials(row, ((chunk - row[FIRST_CHUNK]) * CHUNK + at) / PIECE, terms + at, 0, 1);
  }
}
#endif
