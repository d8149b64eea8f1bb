// Join the partitions that `attend` has left.
//
// Compiled for DTYPE and PART_DTYPE.
#include "decode.cuh"

constexpr int AT_ONCE = 4;  // partitions whose loads a thread has under way

// One output element for every 2^sharing threads, which take its partitions in turn.
extern "C" __global__ void reduce(Batch batch, Formula formula, Partitions partitions,
                                  Results results, u32 head_size, int sharing) {
  const i64 element = thread_in_grid() >> sharing;
  const int ways = 1 << sharing, rank = threadIdx.x & (ways - 1);
  const u32 row = element / head_size, lane = element % head_size;
  const u32 query = row / u32(batch.q_heads), head = row % u32(batch.q_heads);
  const int used = query < batch.tokens ? Context(batch, partitions, query).partitions() : 0;
  await_last_kernel();
  Sum<1> sum;
#pragma unroll 1
  for (int first = rank; first < used; first += AT_ONCE * ways) {
    Sum<1> parts[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      const i64 at = row * partitions.count + min(first + i * ways, used - 1);
      const float mass = partitions.exp_sums[at];
      const float average = to_float(partitions.outputs[at * head_size + lane]);
      parts[i] = {partitions.max_logits[at], mass, {mass * average}};
    }
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) sum.add(first + i * ways < used ? parts[i] : Sum<1>());
  }
#pragma unroll 1
  for (int bit = 1; bit < ways; bit *= 2) {
    const auto theirs = [&](float x) { return __shfl_xor_sync(WHOLE_WARP, x, bit); };
    sum.add({theirs(sum.peak), theirs(sum.mass), {theirs(sum.totals[0])}});
  }
  if (used == 1) formula.eps = 0;  // a lone partition is copied
  if (query < batch.tokens && rank == 0)
    finish(sum, formula, results, batch, query, head, lane, head_size);
}
