// Causal attention from any number of new tokens of each sequence to its paged cache.
//
// The warps of a block have different tasks. The first deals out jobs and loads their queries.
// LOADERS warps load K, and as many V. Then come TEAMS warpgroups, each for 64 rows of a job.
//
// Compiled for DTYPE, WIDTH (a head, in whole panels), KEYS (of a tile), TEAMS, LOADERS, PLAIN (a
// positive scale, and no cap or bias) and BY_TMA; without that, for CACHE_DTYPE and ALIGNED too.
#include "load.cuh"
#include "softmax.cuh"

constexpr int HELPERS = ceil_div(1 + 2 * LOADERS, 4);  // warpgroups before the teams
constexpr int THREADS = (HELPERS + TEAMS) * WARPGROUP;
constexpr int HELPER_REGISTERS = BY_TMA ? 40 : 48, TEAM_REGISTERS = BY_TMA ? 232 : 208;
constexpr bool HELD = BY_TMA && WIDTH <= 128;  // whether the queries fit in registers too
constexpr int STAGES = 2;

struct Shared {
  Tile<64 * TEAMS, WIDTH> q;
  Tile<KEYS, WIDTH> k[STAGES], v[STAGES];
  Ring<1> q_ring;
  Ring<STAGES> k_ring, v_ring;
  JobQueue queue;
};

// A warp's part of the block's job `number`. `n` counts the tiles of all its jobs.
inline void attend(Shared& shared, const Batch& batch, const Formula& formula, const Tiling& tiling,
                   const Results& results, const Job& job, u32 number, u32& n, int warp) {
  const int row = 16 * warp + my_row(), tiles = __shfl_sync(WHOLE_WARP, job.tiles, 0);
  Softmax softmax(batch, formula, tiling, job, row);
  float z[KEYS / 2], totals[WIDTH / 2] = {};
  u32 weights[KEYS / 4];
  int first = job.first;
  shared.q_ring.wait(number);
  const Queries<HELD, Tile<64 * TEAMS, WIDTH>> q(shared.q, warp);

  const auto start_keys = [&] {
    shared.k_ring.wait(n);
    q.start_scores(z, shared.k[n % STAGES]);
  };
  const auto weigh = [&](int tile) {
    shared.k_ring.release(n++);
    if (tile == (HELD ? 0 : tiles - 1)) shared.q_ring.release(number);
    softmax.weigh(z, first);
    first += KEYS;
  };
  const auto start_values = [&] {
    shared.v_ring.wait(n - 1);
    start_totals(totals, [&](int key) { return weights + key / 4; }, shared.v[(n - 1) % STAGES]);
  };

  start_keys();
  await_products<0>(z);
  weigh(0);
  round_weights(weights, z);
  // A tile's softmax runs while the tensor cores add up the values of the tile before.
#pragma unroll 1
  for (int tile = 1; tile < tiles; ++tile) {
    start_keys();
    start_values();
    await_products<1>(z);
    weigh(tile);
    // This wait is long over. It keeps the assembler from putting the next one before the softmax.
    shared.v_ring.wait(n - 2 + softmax.zero());
    await_products<0>(totals);
    shared.v_ring.release(n - 2);
    round_weights(weights, z);
    rescale(totals, softmax.decays);
  }
  start_values();
  const float factors[2] = {softmax.finish(0, results.lse), softmax.finish(1, results.lse)};
  await_products<0>(totals);
  shared.v_ring.release(n - 1);
  store_rows(totals, factors, results.out, tiling, job, row, 0, tiling.head_size);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
prefill(const __grid_constant__ TensorMap q, const __grid_constant__ Source k_cache,
        const __grid_constant__ Source v_cache, Batch batch, Formula formula, Tiling tiling,
        Results results) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  if (threadIdx.x == 0) {
    shared.q_ring.init(1, 4 * TEAMS);
    shared.k_ring.init(LOADERS, 4 * TEAMS), shared.v_ring.init(LOADERS, 4 * TEAMS);
    shared.queue.init(2 * LOADERS + 4 * TEAMS);
    fence_async();
  }
  __syncthreads();
  if (tiling.partitions > 1) allow_next_kernel();

  const int warp = my_warp();
  if (warp >= 4 * HELPERS) {
    if constexpr (THREADS > 256) take_registers<TEAM_REGISTERS>();
    u32 n = 0;
    shared.queue.work([&](u32 number, const Job& job) {
      attend(shared, batch, formula, tiling, results, job, number, n, warp - 4 * HELPERS);
    });
  } else {
    if constexpr (THREADS > 256) give_registers<HELPER_REGISTERS>();
    if (warp == 0)
      shared.queue.deal(batch, tiling, [&](u32 n, const Job& job) {
        load_queries(shared.q, shared.q_ring, n, q, tiling, job);
      });
    else if (const bool keys = warp % 2; warp <= 2 * LOADERS)
      load_tiles(keys ? shared.k : shared.v, keys ? shared.k_ring : shared.v_ring, shared.queue,
                 keys ? k_cache : v_cache, batch, tiling, (warp - 1) / 2, warp == 1);
  }
}
