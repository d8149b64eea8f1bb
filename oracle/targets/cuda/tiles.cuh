// One warp's two products over a tile of 16 cached tokens, for up to 8 query heads:
//
//     logits[token, head] = K[token, lane] q[lane, head]
//     totals[lane, head] += V[token, lane] weights[token, head]
//
// The cache is the tensor core's large operand in both, so a small group wastes little. It goes
// from global memory straight to registers: a sum does not care about the order of its terms, so
// tokens and lanes are numbered to suit wide loads, and nothing is staged in shared memory.
#pragma once
#include "decode.cuh"

using Stored = CACHE_DTYPE;
using KCache = KeyCache<const Stored, X_PACKED>;
using VCache = ValueCache<const Stored, X_PACKED>;

constexpr int TILE_HEADS = 8;

// The tokens of the thread's two rows of logits. This order makes the four columns that it holds
// of the second product the consecutive tokens from 4 * my_pair().
inline int my_token(int half) { return my_row() / 2 * 4 + my_row() % 2 + 2 * half; }

// The tokens from `first` on, of which those in [start, stop) count. Each of the others stands for
// the nearest that does, so that no unused slot or table entry is read.
struct Tile {
  int first, start, stop;
  int page;  // of token threadIdx.x % TILE

  Tile(const int* table, int first, int start, int stop) : first(first), start(start), stop(stop) {
    page = table[position(threadIdx.x % TILE) / PAGE];
  }
  bool exists() const { return first < stop; }
  bool counts(int token) const { return start <= first + token && first + token < stop; }
  u32 position(int token) const { return min(max(first + token, start), stop - 1); }

  // Where a token is or, with TOGETHER = 4, the first of the aligned four that it is among.
  template <int TOGETHER = 1, class AnyCache>
  const Stored* find(const AnyCache& cache, int token) const {
    const int row = position(token) % PAGE / TOGETHER * TOGETHER;
    return cache.at(__shfl_sync(WHOLE_WARP, page, token), row);
  }
};

// Of every 4 RUN lanes of q and K, a thread holds RUN.
constexpr int KEY_CHUNKS = ceil_div(HEAD, 4 * RUN);
inline int key_lane(int chunk) { return RUN * (4 * chunk + my_pair()); }

// 8-bit codes become float16 in one step, and bfloat16 in four. So against such keys a query of
// bfloat16 becomes float16 too, times the power of two that brings its largest lane near 2^14.
constexpr bool SHIFTED = BFLOAT && sizeof(Stored) == 1;

struct Queries {
  Chunk<Element, RUN> chunks[KEY_CHUNKS];
  float units[2] = {1, 1};  // undo that power, for the thread's two columns of logits

  explicit Queries(const Element* head) {
#pragma unroll
    for (int i = 0; i < KEY_CHUNKS; ++i)
      chunks[i] = Chunk<Element, RUN>::load<ALIGNED>(head + key_lane(i), HEAD - key_lane(i));
  }

  void shift() {
    float largest = 0x1p-100f;
#pragma unroll
    for (int i = 0; i < KEY_CHUNKS * RUN; ++i)
      largest = fmaxf(largest, fabsf(to_float(chunks[i / RUN][i % RUN])));
#pragma unroll
    for (int bit = 1; bit < 4; bit *= 2)
      largest = fmaxf(largest, __shfl_xor_sync(WHOLE_WARP, largest, bit));
    const u32 unit = (__float_as_uint(largest) & 0x7f800000) - (14 << 23);
    const float factor = __uint_as_float((254 << 23) - unit);
#pragma unroll
    for (auto& chunk : chunks)
#pragma unroll
      for (int i = 0; i < RUN; i += 2)
        chunk.words[i / 2] =
            round_pair<false>(to_float(chunk[i]) * factor, to_float(chunk[i + 1]) * factor);
#pragma unroll
    for (int h = 0; h < 2; ++h)
      units[h] = __uint_as_float(__shfl_sync(WHOLE_WARP, unit, 4 * (2 * my_pair() + h)));
  }
};

struct Keys {
  const KCache cache;
  Chunk<Stored, RUN> chunks[2][KEY_CHUNKS];

  Keys(const KCache& all, int kv_head) : cache(all.from(kv_head, key_lane(0))) {}

  void load(const Tile& tile) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Stored* key = tile.find(cache, my_token(half));
#pragma unroll
      for (int i = 0; i < KEY_CHUNKS; ++i)
        chunks[half][i] = Chunk<Stored, RUN>::load<ALIGNED, true>(key + cache.offset(4 * RUN * i),
                                                                  HEAD - key_lane(i));
    }
  }

  u32 operand(int half, int i, int j) const {
    return SHIFTED ? chunks[half][i].pair<float16>(j) : chunks[half][i].pair<Element>(j);
  }

  void multiply(const Queries& q, float (&logits)[4]) const {
#pragma unroll
    for (int step = 0; step < KEY_CHUNKS * RUN / 4; ++step) {
      const int i = step / (RUN / 4), j = step % (RUN / 4) * 2;
      const u32 a[4] = {operand(0, i, j), operand(1, i, j), operand(0, i, j + 1),
                        operand(1, i, j + 1)};
      mma<BFLOAT && !SHIFTED>(logits, a, q.chunks[i].words[j], q.chunks[i].words[j + 1]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) logits[i] *= q.units[i % 2];
  }
};

#if X_PACKED && ALIGNED
// Tokens are adjacent in memory, as the tensor core wants them: one load takes four of a lane.
struct Values {
  static constexpr int STEPS = ceil_div(HEAD, 16);
  const VCache cache;
  Chunk<Stored, 4> chunks[STEPS][2];
  u32 masks[2];  // a load may take unused slots along, and they may hold NaN

  static int lane(int step, int half) { return 16 * step + 8 * half + my_row(); }

  Values(const VCache& all, int kv_head) : cache(all.from(kv_head, lane(0, 0))) {}

  void load(const Tile& tile) {
    const int token = 4 * my_pair();
    const Stored* four = tile.find<4>(cache, token);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int low = token + 2 * half;
      masks[half] = (tile.counts(low) ? 0xffff : 0) | (tile.counts(low + 1) ? 0xffff0000 : 0);
#pragma unroll
      for (int step = 0; step < STEPS; ++step)
        chunks[step][half] = Chunk<Stored, 4>::load<true>(four + cache.offset(16 * step + 8 * half),
                                                          HEAD - lane(step, half));
    }
  }

  u32 operand(int step, int half, int side) const {
    return chunks[step][half].pair<Element>(side) & masks[side];
  }
};
#else
// Of every 8 RUN lanes a thread loads RUN, of each of its four tokens, and then pairs up tokens.
struct Values {
  static constexpr int CHUNKS = ceil_div(HEAD, 8 * RUN), PAIRS = RUN / 2, STEPS = PAIRS * CHUNKS;
  const VCache cache;
  Chunk<Stored, RUN> chunks[4][CHUNKS];

  static int lane(int step, int half) {
    return RUN * (step / PAIRS * 8 + my_row()) + step % PAIRS * 2 + half;
  }

  Values(const VCache& all, int kv_head) : cache(all.from(kv_head, lane(0, 0))) {}

  void load(const Tile& tile) {
#pragma unroll
    for (int token = 0; token < 4; ++token) {
      const Stored* value = tile.find(cache, 4 * my_pair() + token);
#pragma unroll
      for (int i = 0; i < CHUNKS; ++i)
        chunks[token][i] = Chunk<Stored, RUN>::load<ALIGNED, true>(
            value + cache.offset(8 * RUN * i), HEAD - lane(PAIRS * i, 0), cache.offset(1));
    }
  }

  u32 operand(int step, int half, int side) const {
    const int i = step / PAIRS;
    return chunks[2 * side][i].beside<Element>(chunks[2 * side + 1][i], step % PAIRS * 2 + half);
  }
};
#endif

// totals += V weights. Entry 2 * half + h of a step is Values::lane(step, half) of the thread's
// head h, as entry 2 * half + h of the logits and weights is its my_token(half).
inline void accumulate(float (&totals)[Values::STEPS][4], const Values& v,
                       const float (&weights)[4]) {
  const u32 top = transposed(round_pair<BFLOAT>(weights[0], weights[1]));
  const u32 bottom = transposed(round_pair<BFLOAT>(weights[2], weights[3]));
#pragma unroll
  for (int step = 0; step < Values::STEPS; ++step) {
    const u32 a[4] = {v.operand(step, 0, 0), v.operand(step, 1, 0),
                      v.operand(step, 0, 1), v.operand(step, 1, 1)};
    mma<BFLOAT>(totals[step], a, top, bottom);
  }
}
