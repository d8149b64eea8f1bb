// A block stays on its multiprocessor, and takes one job after another until none is left.
//
// A job is a tile of query rows against one partition of the keys that they see. Its rows are a
// few tokens times a few heads that share a KV head, so each tile of keys serves them all.
#pragma once
#include "async.cuh"

constexpr int BOX = 16;  // keys that the copy engine moves at once

struct Tiling {
  u32* taken;         // counts the jobs after each block's first; null if there are none
  i64 tokens, heads;  // of a job
  i64 together;       // slices of `heads` heads that are worked on at the same time
  i64 partitions, page_size, head_size;
};

struct Job {
  int seq, kv_head, partition;
  int token, tokens, head;  // the first row of q, how many exist, and the first head
  int position;             // of the first token in its sequence
  int start, stop;          // the keys that may be read: the other slots can hold NaN
  int first, tiles;         // the keys that are visited. No tiles means that all work is done
};

// Finds jobs by number, with no plan from the host. Each thread of a warp knows one of 32
// sequences, and as the numbers only grow, the warp only ever moves on to the next 32.
class JobFinder {
  const Batch& batch;
  const Tiling& tiling;
  int seq = my_lane() - 32, token = 0, tokens = 0, length = 0;
  u32 end = 0;  // the jobs up to and with this sequence

  u32 slices() const { return u32(batch.q_heads) / u32(tiling.heads); }
  u32 tiles_of(u32 tokens) const { return ceil_div(tokens, tiling.tokens); }
  u32 jobs_of(u32 tokens) const { return tiles_of(tokens) * slices() * u32(tiling.partitions); }

  void move_on() {
    const u32 before = __shfl_sync(WHOLE_WARP, end, 31);
    seq += 32, tokens = 0;
    if (seq < batch.seqs) {
      token = batch.query_start ? batch.query_start[seq] : seq;
      tokens = batch.query_start ? batch.query_start[seq + 1] - token : 1;
      length = batch.seq_lens[seq];
    }
    end = jobs_of(tokens);
    for (int step = 1; step < 32; step *= 2)
      if (const u32 earlier = __shfl_up_sync(WHOLE_WARP, end, step); my_lane() >= step)
        end += earlier;
    end += before;
  }

  // The last tokens see the most keys, so they come first, and short jobs fill the gaps at the end.
  Job job_of_my_sequence(u32 index) const {
    const auto digit = [&](u32 base) {
      const u32 rest = index % base;
      index /= base;
      return int(rest);
    };
    const int slice = digit(tiling.together), partition = digit(tiling.partitions);
    const int skipped = (tiles_of(tokens) - 1 - digit(tiles_of(tokens))) * int(tiling.tokens);
    const int head = (index * int(tiling.together) + slice) * int(tiling.heads);
    const int kv_head = head / (u32(batch.q_heads) / u32(batch.kv_heads));
    const int count = min(tokens - skipped, int(tiling.tokens));
    const int position = length - tokens + skipped, behind = int(batch.window) - 1;

    const int origin = (max(position, behind) - behind) / BOX * BOX;
    const int start = max(max(length - tokens, behind) - behind, origin);
    const int stop = min(ceil_div(position + count, BOX) * BOX, length);
    const u32 tiles = ceil_div(max(stop - origin, 0), KEYS);
    const int share = ceil_div(tiles, tiling.partitions), passed = partition * share;
    // A job without keys gets one tile that is all masked, and so needs no code of its own.
    return {seq, kv_head, partition, token + skipped, count, head, position, start, stop,
            origin + passed * KEYS, max(min(share, int(tiles) - passed), 1)};
  }

 public:
  JobFinder(const Batch& batch, const Tiling& tiling) : batch(batch), tiling(tiling) {}

  // Whether there is such a job. It is left in `job`, in shared memory.
  bool find(u32 index, Job& job) {
    u32 later;
    while (!(later = __ballot_sync(WHOLE_WARP, index < end)) && seq - my_lane() + 32 < batch.seqs)
      move_on();
    if (my_lane() == __ffs(later) - 1) job = job_of_my_sequence(index - (end - jobs_of(tokens)));
    if (!later && my_lane() == 0) job.tiles = 0;
    return later;
  }
};

// The block's jobs, in shared memory. One warp deals them, and every other works through them.
struct JobQueue {
  static constexpr int DEPTH = 4;
  Ring<DEPTH> ring;
  Barrier wanted;
  Job jobs[DEPTH];

  void init(int workers) { ring.init(1, workers), wanted.init(1); }

  // `dealt(n, job)` is called for the block's job n.
  template <class Action>
  void deal(const Batch& batch, const Tiling& tiling, Action dealt) {
    JobFinder finder(batch, tiling);
    for (u32 n = 0, index = blockIdx.x;; ++n) {
      Barrier& filled = ring.reserve(n);
      const bool found = finder.find(index, jobs[n % DEPTH]);
      filled.arrive();
      if (!found) return;
      dealt(n, jobs[n % DEPTH]);
      wanted.wait(n);
      if (my_lane() == 0) index = gridDim.x + (tiling.taken ? atomicAdd(tiling.taken, 1) : index);
      index = __shfl_sync(WHOLE_WARP, index, 0);
    }
  }

  // One loader calls this for each tile. The next job is taken just early enough to be loaded in
  // time: any earlier, and it might be kept from a block that has nothing to do.
  void report(const Job& job, int tile) {
    if (tile == max(job.tiles - 2, 0)) wanted.arrive();
  }

  template <class Action>
  void work(Action run) {
    for (u32 n = 0;; ++n) {
      ring.wait(n);
      if (!jobs[n % DEPTH].tiles) return;
      run(n, jobs[n % DEPTH]);
      ring.release(n);
    }
  }
};
