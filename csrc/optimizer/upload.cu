// Copies its own argument into device memory. The driver reads arguments as it queues a launch,
// so the host may overwrite its copy at once.

struct Payload { Word words[UPLOAD_WORDS]; };

extern "C" __global__ void __launch_bounds__(THREADS) upload(Word* target, Word count, const Payload payload) {
  for (int index = threadIdx.x; index < count; index += THREADS) target[index] = payload.words[index];
}
