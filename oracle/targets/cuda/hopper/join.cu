// Join the partitions of each head: their outputs, weighed by their shares of the softmax.
//
// Compiled for DTYPE.
#include "../batch.cuh"

// One thread for each chunk of a head. `parts` has the partitions as further heads.
extern "C" __global__ void join(Results parts, Results results, Batch batch, int partitions,
                                u32 chunks) {
  const u32 index = thread_in_grid(), row = index / chunks, lane = index % chunks * 8;
  const u32 token = row / u32(batch.q_heads), head = row % u32(batch.q_heads);
  const int tokens = batch.query_start ? batch.query_start[batch.seqs] : batch.seqs;
  await_last_kernel();
  if (token >= tokens) return;
  const float* lses = parts.lse + row * partitions;
  float peak = MINUS_INFINITY, mass = 0, totals[8] = {};
#pragma unroll 8
  for (int i = 0; i < partitions; ++i) peak = fmaxf(peak, lses[i]);
#pragma unroll 8
  for (int i = 0; i < partitions; ++i) {
    const Element* from = parts.out.at(token, head * partitions + i) + lane;
    const auto part = Chunk<Element>::load<true>(from, 8);
    const float weight = peak == MINUS_INFINITY ? 0 : __expf(lses[i] - peak);
    mass += weight;
#pragma unroll
    for (int j = 0; j < 8; ++j) totals[j] += weight * to_float(part[j]);
  }
  const float inverse = mass == 0 ? 0 : __fdividef(1, mass);
  Chunk<Element> out;
#pragma unroll
  for (int j = 0; j < 4; ++j)
    out.words[j] = round_pair<BFLOAT>(totals[2 * j] * inverse, totals[2 * j + 1] * inverse);
  out.store<true>(results.out.at(token, head) + lane, 8);
  if (results.lse && lane == 0) results.lse[row] = peak + __logf(mass);
}
