// Sums in a fixed order, with no atomics, so that the bits are the same on every run.

#if ON_GPU
template <class T> DEVICE T warp_sum(T x) {
  for (int distance = 16; distance; distance /= 2) x += __shfl_xor_sync(~0u, x, distance);
  return x;
}

// Only the block's first thread gets the sum.
template <class T> DEVICE double block_sum(T x) {
  __shared__ T warps[THREADS / 32];
  x = warp_sum(x);
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = x;
  __syncthreads();
  double total = 0;
  if (threadIdx.x == 0)
    for (int warp = 0; warp < THREADS / 32; ++warp) total += warps[warp];
  return total;
}

// A team is one thread or a warp. All of its threads get the sum.
DEVICE REAL team_sum(const REAL* terms, int count, int member, int team) {
  REAL sum = 0;
#pragma unroll 8
  for (int at = member; at < count; at += team) sum += terms[at];
  return team > 1 ? warp_sum(sum) : sum;
}
#else
// A team is one thread, with a vector of sums.
DEVICE REAL team_sum(const REAL* terms, int count, int, int) {
  constexpr int LANES = 32;
  REAL lanes[LANES] = {};
  int at = 0;
  for (; at + LANES <= count; at += LANES) EACH_LANE lanes[lane] += terms[at + lane];
  double sum = 0;
  if (at) EACH_LANE sum += lanes[lane];
  for (; at < count; ++at) sum += terms[at];
  return sum;
}
#endif
