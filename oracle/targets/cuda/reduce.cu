// Join the partitions that `attend` has left.
//
// Compiled for DTYPE and PART_DTYPE.
#include "decode.cuh"

// One output element for every 2^sharing threads, which take its partitions in turn.
extern "C" __global__ void reduce(Batch batch, Formula formula, Partitions partitions,
                                  Results results, u32 head_size, int sharing) {
  const i64 element = thread_in_grid() >> sharing;
  const int ways = 1 << sharing, rank = threadIdx.x & (ways - 1), lane = element % head_size;
  const u32 row = element / head_size, seq = row / u32(batch.q_heads), head = row % u32(batch.q_heads);
  wait_for_earlier_kernels();
  admit_next_kernel();
  const int used = seq < batch.seqs ? Context(batch, partitions, seq).partitions() : 0;
  Sum sum;
#pragma unroll 4
  for (int partition = rank; partition < used; partition += ways) {
    const i64 at = row * partitions.count + partition;
    const float mass = partitions.exp_sums[at];
    sum.add({partitions.max_logits[at], mass, mass * to_float(partitions.outputs[at * head_size + lane])});
  }
#pragma unroll 1
  for (int bit = 1; bit < ways; bit *= 2) {
    const auto theirs = [&](float x) { return __shfl_xor_sync(WHOLE_WARP, x, bit); };
    sum.add({theirs(sum.peak), theirs(sum.mass), theirs(sum.total)});
  }
  if (used == 1) formula.eps = 0;  // a lone partition is copied
  if (seq < batch.seqs && rank == 0) finish(sum, formula, results, batch, seq, head, lane);
}
