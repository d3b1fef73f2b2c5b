// Adds the partial sums that the pieces of many tensors have left, in double and in a fixed order.
//
// `rows` has one row for each sum of each tensor. A sum is over UNIT_COUNT units of UNIT_SIZE neighbouring elements,
// or over one unit that is the whole tensor. Piece p has PIECE_SIZE elements, and left its share of unit u at p + u.
// A TEAM of threads adds one unit's partials: one thread where they are few, and else the whole block.

constexpr int LANES = 16;  // loads that a thread waits for together: this kernel's time is all latency

DEVICE double member_sum(const Word* row, Word unit, int member, int team) {
  const REAL* partials = (const REAL*)row[PARTIALS] + unit;
  const Word start = unit * row[UNIT_SIZE], last = (start + row[UNIT_SIZE] - 1) / row[PIECE_SIZE];
  double sum = 0;
  for (Word piece = start / row[PIECE_SIZE] + member; piece <= last; piece += LANES * team) {
    REAL loaded[LANES];
    EACH_LANE loaded[lane] = piece + lane * team <= last ? partials[piece + lane * team] : 0;
    EACH_LANE sum += loaded[lane];
  }
  return sum;
}

#if ON_GPU
extern "C" __global__ void __launch_bounds__(THREADS) totals(const Word* rows, const int* owners) {
  const Word* row = rows + (Word)owners[blockIdx.x] * ROW_WORDS;
  const Word block = blockIdx.x - row[FIRST_CHUNK], unit = block * THREADS + threadIdx.x;
  double* totals = (double*)row[TOTALS];
  if (row[TEAM] > 1) {
    const double sum = block_sum(member_sum(row, block, threadIdx.x, THREADS));
    if (threadIdx.x == 0) totals[block] = sum;
  } else if (unit < row[UNIT_COUNT]) {
    totals[unit] = member_sum(row, unit, 0, 1);
  }
}
#else
extern "C" void totals(int, Word blocks, const Word* rows, const int* owners) {
  for (Word block = 0; block < blocks; ++block) {
    const Word* row = rows + (Word)owners[block] * ROW_WORDS;
    if (block == row[FIRST_CHUNK])
      for (Word unit = 0; unit < row[UNIT_COUNT]; ++unit) ((double*)row[TOTALS])[unit] = member_sum(row, unit, 0, 1);
  }
}
#endif
