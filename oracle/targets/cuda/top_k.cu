// The k largest scores of each row. One block takes a row, and each warp a stretch of it.
//
// A sample of the row suggests a floor that somewhat more than k scores reach. Each warp lists
// those in its stretch, and a radix select on the lists finds the k-th largest. The floor only
// saves time: a warp whose list overflows goes through its whole stretch instead, and all do if
// fewer than k scores reach the floor.
//
// Compiled for DTYPE, THREADS and LISTED (the entries of all lists together).
#include "memory.cuh"

using Score = DTYPE;

constexpr int WARPS = THREADS / 32, CAPACITY = LISTED / WARPS;
constexpr int BINS = 2048, SAMPLES = 4096, SAMPLED_TOGETHER = 8;

inline int lane() { return threadIdx.x % 32; }
inline int warp() { return threadIdx.x / 32; }

// Integers in the order of the floats. Adding 0 gives both zeros the same key.
inline u32 key_of(Score score) {
  const u32 bits = __float_as_uint(__fadd_rn(to_float(score), 0));
  return bits >> 31 ? ~bits : bits | 1u << 31;
}
inline float score_of(u32 key) { return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key); }

// The sum of x over the lanes before this one.
inline int sum_before_lane(int x) {
  int sum = x;
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const int other = __shfl_up_sync(WHOLE_WARP, sum, step);
    if (lane() >= step) sum += other;
  }
  return sum - x;
}

// The sum of x over all threads of the warps before `end`.
inline int sum_of_warps(int x, int end) {
  __shared__ int sums[WARPS];
  const int sum = __reduce_add_sync(WHOLE_WARP, x);
  __syncthreads();  // the last call has read `sums`
  if (lane() == 0) sums[warp()] = sum;
  __syncthreads();
  return __reduce_add_sync(WHOLE_WARP, lane() < end ? sums[lane()] : 0);
}

// The least key that is taken, and how many of its equals are.
struct Cut {
  u32 least;
  int ties;
};

// The k-th largest of some keys, 11 bits at a time. After two levels it lacks the last 10 bits.
template <class Keys>
Cut kth_largest(const Keys& keys, int k, int levels) {
  constexpr int OWN = BINS / THREADS;
  __shared__ int counts[BINS];
  __shared__ Cut found;
  const int top = BINS - 1 - threadIdx.x * OWN;  // this thread has the bins from here down
  Cut cut = {0, k};
  u32 known = 0;
  for (int level = 0; level < levels; ++level) {
    const int shift = max(21 - 11 * level, 0);
    for (int i = 0; i < OWN; ++i) counts[top - i] = 0;
    __syncthreads();
    keys.visit([&](bool live, int, u32 key) {
      if (live && (key & known) == cut.least) atomicAdd(&counts[key >> shift & BINS - 1], 1);
    });
    __syncthreads();
    int own = 0;
    for (int i = 0; i < OWN; ++i) own += counts[top - i];
    int wanted = cut.ties - sum_of_warps(own, warp()) - sum_before_lane(own);
    for (int i = 0; i < OWN; wanted -= counts[top - i++])
      if (0 < wanted && wanted <= counts[top - i])
        found = {cut.least | u32(top - i) << shift, wanted};
    __syncthreads();
    cut = found;
    known = ~0u << shift;
  }
  return cut;
}

// Short runs of scores, spread evenly over a row.
struct Sample {
  u32 keys[SAMPLES / THREADS];

  Sample(const Score* row, int length) {
#pragma unroll
    for (int i = 0; i < SAMPLES / THREADS; ++i) {
      const u32 at = i * THREADS + threadIdx.x, within = at % SAMPLED_TOGETHER;
      keys[i] = key_of(row[min(i64(at - within) * length / SAMPLES + within, i64(length - 1))]);
    }
  }

  template <class Visitor>
  void visit(Visitor visitor) const {
#pragma unroll
    for (u32 key : keys) visitor(true, 0, key);
  }

  // Of the k largest, `share` are expected in the sample. The rest is a margin for chance.
  float floor_for(int k, int length) const {
    const float share = float(k) * SAMPLES / length;
    const int rank = min(int(1.25f * share + 3 * sqrtf(share)) + 2, SAMPLES);
    return score_of(kth_largest(*this, rank, 2).least);
  }
};

// The scores of a warp that may be taken: those that `list` names, or else all from `first` on.
struct Candidates {
  const Score* row;
  int first, count;
  const int* list = nullptr;

  // Lists the indices of the scores that reach `floor`, as far as they fit, and counts them.
  int collect(float floor, int* indices) const {
    int listed = 0;
    for (int start = 0; start < count; start += 32 * 32) {
      const Score* from = row + first + start + lane();
      const int left = count - start;
      Score scores[32];
#pragma unroll
      for (int i = 0; i < 32; ++i) scores[i] = 32 * i + lane() < left ? from[32 * i] : Score{};
      u32 marks = 0;  // lane i has a bit for each of the scores 32 i to 32 i + 31
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const u32 reached = __ballot_sync(WHOLE_WARP, !(to_float(scores[i]) < floor));
        if (lane() == i) marks = reached;
      }
      marks &= u32((1ull << min(max(left - 32 * lane(), 0), 32)) - 1);
      int place = listed + sum_before_lane(__popc(marks));
      listed += __reduce_add_sync(WHOLE_WARP, __popc(marks));
      for (; marks && place < CAPACITY; marks &= marks - 1)
        indices[place++] = first + start + 32 * lane() + __ffs(marks) - 1;
    }
    return listed;
  }

  // The whole warp meets 32 candidates at a time, in the order of their indices.
  template <class Visitor>
  void visit(Visitor visitor) const {
    constexpr int AHEAD = 4;
    for (int start = lane(); start - lane() < count; start += 32 * AHEAD) {
      int indices[AHEAD];
      u32 keys[AHEAD];
#pragma unroll
      for (int i = 0; i < AHEAD; ++i) {
        const int at = min(start + 32 * i, count - 1);
        indices[i] = list ? list[at] : first + at;
        keys[i] = key_of(row[indices[i]]);
      }
#pragma unroll
      for (int i = 0; i < AHEAD; ++i) visitor(start + 32 * i < count, indices[i], keys[i]);
    }
  }

  // Writes the indices of those above the cut, and of the first that are on it.
  void write(Cut cut, int* out) const {
    int above = 0, tied = 0;
    visit([&](bool live, int, u32 key) {
      above += live && key > cut.least;
      tied += live && key == cut.least;
    });
    above = sum_of_warps(above, warp());
    tied = sum_of_warps(tied, warp());
    visit([&](bool live, int index, u32 key) {
      const u32 are_above = __ballot_sync(WHOLE_WARP, live && key > cut.least);
      const u32 are_tied = __ballot_sync(WHOLE_WARP, live && key == cut.least);
      const u32 before = (1u << lane()) - 1;
      const int tie = tied + __popc(are_tied & before);
      if (live && (key > cut.least || (key == cut.least && tie < cut.ties)))
        out[above + __popc(are_above & before) + min(tie, cut.ties)] = index;
      above += __popc(are_above);
      tied += __popc(are_tied);
    });
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1024 / THREADS)
    top_k(const Score* scores, i64 row_stride, const int* lengths, const int* row_starts, int* out,
          i64 out_stride, int k) {
  extern __shared__ int lists[];
  await_last_kernel();
  allow_next_kernel();
  const int length = lengths[blockIdx.x];
  const Score* row = scores + blockIdx.x * row_stride + (row_starts ? row_starts[blockIdx.x] : 0);
  out += blockIdx.x * out_stride;
  if (length <= k) {
    for (int i = threadIdx.x; i < k; i += THREADS) out[i] = i < length ? i : -1;
    return;
  }

  const float floor = Sample(row, length).floor_for(k, length);
  const int stretch = ceil_div(i64(length), THREADS) * 32, first = warp() * stretch;
  Candidates candidates = {row, first, min(stretch, length - first)};
  int* list = lists + warp() * CAPACITY;
  const int listed = candidates.collect(floor, list);
  const bool enough = sum_of_warps(lane() == 0 ? listed : 0, WARPS) >= k;
  if (enough && listed <= CAPACITY) candidates = {row, first, listed, list};
  candidates.write(kth_largest(candidates, k, 3), out);
}
