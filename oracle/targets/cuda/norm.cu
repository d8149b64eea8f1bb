// RMS norm of each head of the queries and keys, in place.
//
// Compiled for DTYPE, Q_HEADS, KV_HEADS, HEAD, ALIGNED and TEAM: the threads that share a head.
#include "memory.cuh"

using Element = DTYPE;

constexpr int LANES = 16 / sizeof(Element), CHUNKS = ceil_div(HEAD, LANES * TEAM);
using Lanes = Chunk<Element, LANES>;

struct Operand {
  Rows<Element> x;
  const Element* weight;
  float eps;
};

extern "C" __global__ void qk_norm(Operand q, Operand k, i64 tokens) {
  const i64 row = thread_in_grid() / TEAM, token = row / (Q_HEADS + KV_HEADS);
  const int head = row % (Q_HEADS + KV_HEADS);
  const bool is_q = head < Q_HEADS;
  Element* x = is_q ? q.x.at(token, head) : k.x.at(token, head - Q_HEADS);
  const Element* weight = is_q ? q.weight : k.weight;
  const auto lane = [](int chunk) { return int(chunk * TEAM + threadIdx.x % TEAM) * LANES; };
  // Threads past the end have no lanes, but stay for the shuffles.
  const auto count = [&](int chunk) { return token < tokens ? HEAD - lane(chunk) : 0; };

  Lanes chunks[CHUNKS];
#pragma unroll
  for (int i = 0; i < CHUNKS; ++i) chunks[i] = Lanes::load<ALIGNED>(x + lane(i), count(i));
  float squares = 0;
#pragma unroll
  for (const Lanes& chunk : chunks)
#pragma unroll
    for (int j = 0; j < LANES; ++j) squares += to_float(chunk[j]) * to_float(chunk[j]);
#pragma unroll
  for (int bit = 1; bit < TEAM; bit *= 2) squares += __shfl_xor_sync(WHOLE_WARP, squares, bit);
  const float inverse_rms = rsqrtf(squares * (1.f / HEAD) + (is_q ? q.eps : k.eps));

#pragma unroll
  for (int i = 0; i < CHUNKS; ++i) {
    const Lanes gains = Lanes::load<ALIGNED>(weight + lane(i), count(i));
    Lanes normed = {};
#pragma unroll
    for (int j = 0; j < LANES; ++j)
      normed.put(j, from_float<Element>(to_float(chunks[i][j]) * inverse_rms * to_float(gains[j])));
    normed.store<ALIGNED>(x + lane(i), count(i));
  }
}
