// Attention from each new token by itself to its sequence's paged cache.
//
// A task is one partition of a query's keys, for up to 8 query heads of one KV head. A team of
// warps takes its tiles in turn, and then joins their sums. reduce.cu joins the partitions so too.
//
// Compiled for DTYPE, CACHE_DTYPE, PART_DTYPE, HEAD, PAGE, X_PACKED, ALIGNED, RUN (the lanes in a
// load from the cache), WARPS (of a block) and BLOCKS_PER_SM.
#include "tiles.cuh"

struct Task {
  int query, partition, kv_head, first_head, heads;

  // Neighbouring tasks read neighbouring heads of the same pages.
  Task(const Batch& batch, u32 partitions, u32 index) {
    const u32 kv_heads = batch.kv_heads, group = u32(batch.q_heads) / kv_heads;
    const u32 slices = ceil_div(group, TILE_HEADS), skipped = index % slices * TILE_HEADS;
    kv_head = index / slices % kv_heads;
    partition = index / slices / kv_heads % partitions;
    query = index / slices / kv_heads / partitions;
    first_head = kv_head * group + skipped;
    heads = min(int(group - skipped), TILE_HEADS);
  }
  // Spare columns repeat the last head, and are dropped at the end.
  int head(int column) const { return first_head + min(column, heads - 1); }
};

constexpr int LANES_PER_THREAD = ceil_div(HEAD, 32);

// What a warp leaves in shared memory for its team. The odd width spreads it over the banks.
struct WarpSums {
  float peaks[TILE_HEADS], masses[TILE_HEADS], totals[TILE_HEADS][HEAD + 1];

  Sum<LANES_PER_THREAD> read(int column, int lane) const {
    Sum<LANES_PER_THREAD> sum = {peaks[column], masses[column]};
#pragma unroll
    for (int i = 0; i < LANES_PER_THREAD; ++i)
      if (lane + 32 * i < HEAD) sum.totals[i] = totals[column][lane + 32 * i];
    return sum;
  }
};

// A warp's running softmax. Each thread has the heads 2 * my_pair() + h, for h of 0 and 1.
struct Softmax {
  float peaks[2] = {MINUS_INFINITY, MINUS_INFINITY}, masses[2] = {}, totals[Values::STEPS][4] = {};

  // Turn logits into weights, and bring the sums so far to their scale.
  void weigh(float (&z)[4]) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      float peak = fmaxf(peaks[h], fmaxf(z[h], z[2 + h]));
#pragma unroll
      for (int bit = 4; bit < 32; bit *= 2)
        peak = fmaxf(peak, __shfl_xor_sync(WHOLE_WARP, peak, bit));
      const float decay = __expf(peaks[h] - peak);
      z[h] = __expf(z[h] - peak), z[2 + h] = __expf(z[2 + h] - peak);
      peaks[h] = peak, masses[h] = masses[h] * decay + (z[h] + z[2 + h]);
#pragma unroll
      for (auto& step : totals) step[h] *= decay, step[2 + h] *= decay;
    }
  }

  void publish(WarpSums& sums, float v_scale) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int column = 2 * my_pair() + h;
#pragma unroll
      for (int bit = 4; bit < 32; bit *= 2)
        masses[h] += __shfl_xor_sync(WHOLE_WARP, masses[h], bit);
      if (my_row() == 0) sums.peaks[column] = peaks[h], sums.masses[column] = masses[h];
#pragma unroll
      for (int i = 0; i < 2 * Values::STEPS; ++i)
        if (const int lane = Values::lane(i / 2, i % 2); lane < HEAD)
          sums.totals[column][lane] = totals[i / 2][i % 2 * 2 + h] * v_scale;
    }
  }
};

// Products q.k become logits: scaled, capped, biased by their distance from `query`, and masked.
inline void to_logits(float (&z)[4], const Formula& formula, const float (&slopes)[2],
                      const Tile& tile, int query) {
#pragma unroll
  for (float& each : z) each *= formula.scale;
  if (formula.softcap) {
#pragma unroll
    for (float& each : z) each = formula.softcap * tanhf(__fdividef(each, formula.softcap));
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int token = my_token(i / 2);
    const float bias = slopes[i % 2] * (tile.first + token - query);
    z[i] = tile.counts(token) ? z[i] + bias : MINUS_INFINITY;
  }
}

// One warp's pass over a task's tokens: the tile at `first`, and one in every `step` tokens.
inline void walk(Softmax& softmax, Queries queries, Keys keys, Values values,
                 const Formula& formula, const Task& task, const int* table,
                 const Context& context, int first, int stop, int step) {
  const auto tile_at = [&](int first) { return Tile(table, first, context.start, stop); };
  const auto slope = [&](int h) {
    return formula.alibi_slopes ? formula.alibi_slopes[task.head(2 * my_pair() + h)] : 0;
  };
  const float slopes[2] = {slope(0), slope(1)};
  // K and V are each reloaded as soon as they have been used, so a load is always under way.
  // The table is read a tile further ahead.
  Tile tile = tile_at(first), next = tile_at(first + step);
  keys.load(tile);
  values.load(tile);
  if constexpr (SHIFTED) queries.shift();
#pragma unroll 1
  while (true) {
    const Tile later = tile_at(next.first + step);
    float z[4] = {};
    keys.multiply(queries, z);
    if (next.exists()) keys.load(next);
    to_logits(z, formula, slopes, tile, context.length - 1);
    softmax.weigh(z);
    accumulate(softmax.totals, values, z);
    if (!next.exists()) return;
    values.load(next);
    tile = next, next = later;
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, BLOCKS_PER_SM)
attend(Rows<const Element> q, KCache k_cache, VCache v_cache, Batch batch, Formula formula,
       Partitions partitions, Results results, u32 team) {
  extern __shared__ WarpSums warp_sums[];
  if (partitions.outputs) allow_next_kernel();
  const u32 warp = my_warp(), rank = warp % team;
  const Task task(batch, partitions.count, blockIdx.x * (WARPS / team) + warp / team);
  if (task.query >= batch.tokens) return;
  const Queries queries(q.at(task.query, task.head(my_row())));
  const Context context(batch, partitions, task.query);
  if (partitions.outputs && task.partition >= context.partitions()) return;

  Softmax softmax;
  const int begin = context.origin + task.partition * context.size;
  const int first = begin + rank * TILE, stop = min(begin + context.size, context.length);
  const int* table = batch.block_table + context.seq * batch.table_stride;
  if (first < stop)
    walk(softmax, queries, Keys(k_cache, task.kv_head), Values(v_cache, task.kv_head), formula,
         task, table, context, first, stop, team * TILE);
  softmax.publish(warp_sums[warp], formula.v_scale);
  __syncthreads();

  const WarpSums* mates = warp_sums + warp - rank;
#pragma unroll 1
  for (int column = rank; column < task.heads; column += team) {
    const int head = task.head(column), lane = threadIdx.x % 32;
    Sum<LANES_PER_THREAD> sum = mates[0].read(column, lane);
#pragma unroll 1
    for (int mate = 1; mate < team; ++mate) sum.add(mates[mate].read(column, lane));
    if (partitions.outputs) {
      const i64 at = (task.query * batch.q_heads + head) * partitions.count + task.partition;
      sum.store(partitions.outputs + at * HEAD, lane, HEAD, formula.eps);
      if (lane == 0) partitions.exp_sums[at] = sum.mass, partitions.max_logits[at] = sum.peak;
    } else {
      finish(sum, formula, results, batch, task.query, head, lane, HEAD);
    }
  }
}
