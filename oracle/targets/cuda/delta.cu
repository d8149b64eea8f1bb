// One token of the gated delta rule for each sequence, on a pool of states:
//
//     S = exp(log_decay) S;   S = S + beta (v - S k) k^T;   out = scale S q
//
// No row of S needs another. A team of threads reads one, updates it in registers and writes it
// back, so the state crosses the memory bus once each way.
//
// Compiled for DTYPE, STATE_DTYPE, ALIGNED and TEAM (threads to a row).
#include "memory.cuh"

using Element = DTYPE;
using State = STATE_DTYPE;

constexpr float L2_EPS = 1e-6f;
constexpr int CHUNKS = 4;

// A thread's share of a vector over K: four lanes in every 4 TEAM.
struct Share {
  float lanes[CHUNKS][4];

  static int first(int chunk) { return 4 * (TEAM * chunk + threadIdx.x % TEAM); }

  // Lanes from `size` on are 0, and are not read.
  template <class T>
  Share(const T* vector, int size) {
#pragma unroll
    for (int i = 0; i < CHUNKS; ++i) {
      const auto chunk = Chunk<T, 4>::template load<ALIGNED>(vector + first(i), size - first(i));
#pragma unroll
      for (int j = 0; j < 4; ++j) lanes[i][j] = to_float(chunk[j]);
    }
  }

  void store(State* vector, int size) const {
#pragma unroll
    for (int i = 0; i < CHUNKS; ++i) {
      Chunk<State, 4> chunk = {};
#pragma unroll
      for (int j = 0; j < 4; ++j) chunk.put(j, from_float<State>(lanes[i][j]));
      chunk.store<ALIGNED>(vector + first(i), size - first(i));
    }
  }

  float dot(const Share& other) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 4 * CHUNKS; ++i) sum += lanes[i / 4][i % 4] * other.lanes[i / 4][i % 4];
#pragma unroll
    for (int bit = 1; bit < TEAM; bit *= 2) sum += __shfl_xor_sync(WHOLE_WARP, sum, bit);
    return sum;
  }

  // this = mine this + theirs other
  void become(float mine, const Share& other, float theirs) {
#pragma unroll
    for (int i = 0; i < 4 * CHUNKS; ++i)
      lanes[i / 4][i % 4] = mine * lanes[i / 4][i % 4] + theirs * other.lanes[i / 4][i % 4];
  }
};

// [slots, heads, rows, lanes]
struct Pool {
  State* data;
  i64 slot_stride, head_stride, row_stride;
  const int* slots;       // negative for padding
  const bool* has_state;  // null if all have

  State* at(int slot, int head, int row) const {
    return data + (slot * slot_stride + head * head_stride + row * row_stride);
  }
};

struct Gates {
  Rows<const Element> beta;  // null if it is float32
  Rows<const float> float_beta, log_decay;
};

// The grid is [blocks of rows, heads, sequences], so that blocks run in the order of memory.
extern "C" __global__ void delta_step(Rows<const Element> q, Rows<const Element> k,
                                      Rows<const Element> v, Gates gates, Pool pool,
                                      Rows<Element> out, u32 group, int key_size, int value_size,
                                      float scale, int l2norm) {
  await_last_kernel();
  allow_next_kernel();
  const u32 seq = blockIdx.z, head = blockIdx.y;
  const int row = (blockIdx.x * blockDim.x + threadIdx.x) / TEAM, slot = pool.slots[seq];
  const bool has_state = !pool.has_state || pool.has_state[seq];
  const Share query(q.at(seq, head / group), key_size), key(k.at(seq, head / group), key_size);
  const float log_decay = *gates.log_decay.at(seq, head);
  const float beta = gates.beta.data ? to_float(*gates.beta.at(seq, head))
                                     : *gates.float_beta.at(seq, head);
  const float value = to_float(v.at(seq, head)[min(row, value_size - 1)]);

  // A row that does not exist has no lanes, but its threads stay for the shuffles.
  const int lanes = slot >= 0 && row < value_size ? key_size : 0;
  State* place = pool.at(slot, head, row);
  Share state(place, has_state ? lanes : 0);

  const float q_unit = l2norm ? rsqrtf(query.dot(query) + L2_EPS) : 1;
  const float k_unit = l2norm ? rsqrtf(key.dot(key) + L2_EPS) : 1;
  const float decay = expf(log_decay), predicted = decay * k_unit * state.dot(key);
  state.become(decay, key, beta * (value - predicted) * k_unit);
  state.store(place, lanes);
  const float result = state.dot(query) * q_unit * scale;
  if (lanes && threadIdx.x % TEAM == 0) out.at(seq, head)[row] = from_float<Element>(result);
}
