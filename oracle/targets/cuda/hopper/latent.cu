// Latent attention (MLA): a row of the cache is a key, and its first VALUE lanes are the value.
//
// The totals of 64 query rows fill the registers of two warpgroups, so the work is cut by stage.
// After the warps that deal and load, one warpgroup turns each tile of keys into weights, and two
// more each add up half of the lanes of the values.
//
// Compiled for DTYPE, WIDTH, VALUE, KEYS, LOADERS, PLAIN and BY_TMA, as prefill.cu is.
#include "load.cuh"
#include "softmax.cuh"

constexpr int STAGES = 2, HALF = VALUE / 2;
static_assert(KEYS == PANEL && WIDTH == VALUE + PANEL && BY_TMA);

// A tile's weights replace its lanes past the value, which are spent by then.
struct Shared {
  Tile<64, WIDTH> q, tiles[STAGES];
  float decays[STAGES][64], factors[64];
  Ring<1> q_ring, factor_ring;
  Ring<STAGES> ring;
  Barrier weighed[STAGES];
  JobQueue queue;
};

inline void share(float* rows, const float (&mine)[2], int row) {
  if (my_pair() < 2) rows[row + 8 * my_pair()] = my_pair() ? mine[1] : mine[0];
}

inline void weigh(Shared& shared, const Batch& batch, const Formula& formula, const Tiling& tiling,
                  float* lse, int warp) {
  const int row = 16 * warp + my_row();
  u32 n = 0;
  shared.queue.work([&](u32 number, const Job& job) {
    Softmax softmax(batch, formula, tiling, job, row);
    const int tiles = job.tiles, first = job.first;
    shared.q_ring.wait(number);
    const Queries<false, Tile<64, WIDTH>> q(shared.q, warp);
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile, ++n) {
      float z[KEYS / 2];
      u32 weights[KEYS / 4];
      shared.ring.wait(n);
      q.start_scores(z, shared.tiles[n % STAGES]);
      await_products<0>(z);
      if (tile == tiles - 1) shared.q_ring.release(number);
      softmax.weigh(z, first + tile * KEYS);
      round_weights(weights, z);
      meet(1, WARPGROUP);  // no warp still reads the lanes that the weights replace
#pragma unroll
      for (int key = 0; key < KEYS; key += 16)
        shared.tiles[n % STAGES].write(weights + key / 4, 16 * warp, VALUE + key);
      share(shared.decays[n % STAGES], softmax.decays, row);
      fence_async();
      shared.weighed[n % STAGES].arrive();
    }
    Barrier& filled = shared.factor_ring.reserve(number);
    share(shared.factors, {softmax.finish(0, lse), softmax.finish(1, lse)}, row);
    filled.arrive();
  });
}

inline void add_up(Shared& shared, const Tiling& tiling, const Rows<Element>& out, int warp) {
  const int row = 16 * (warp % 4) + my_row(), first = warp / 4 * HALF;
  u32 n = 0;
  shared.queue.work([&](u32 number, const Job& job) {
    float totals[HALF / 2] = {};
#pragma unroll 1
    for (const u32 end = n + job.tiles; n != end; ++n) {
      const auto& tile = shared.tiles[n % STAGES];
      const float* decays = shared.decays[n % STAGES];
      shared.weighed[n % STAGES].wait(n / STAGES);
      rescale(totals, {decays[row], decays[row + 8]});
      start_totals(totals, [&](int key) { return tile.descriptor(0, VALUE + key); }, tile, first);
      await_products<0>(totals);
      shared.ring.release(n);
    }
    shared.factor_ring.wait(number);
    const float factors[2] = {shared.factors[row], shared.factors[row + 8]};
    shared.factor_ring.release(number);
    store_rows(totals, factors, out, tiling, job, row, first, HALF);
  });
}

extern "C" __global__ void __launch_bounds__(4 * WARPGROUP, 1)
latent(const __grid_constant__ TensorMap q, const __grid_constant__ Source cache, Batch batch,
       Formula formula, Tiling tiling, Results results) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  if (threadIdx.x == 0) {
    shared.q_ring.init(1, 4), shared.factor_ring.init(4, 8), shared.ring.init(LOADERS, 8);
    for (Barrier& each : shared.weighed) each.init(4);
    shared.queue.init(LOADERS + 4 + 8);
    fence_async();
  }
  __syncthreads();
  if (tiling.partitions > 1) allow_next_kernel();

  const int warp = my_warp();
  if (warp >= 8) {
    take_registers<168>();
    add_up(shared, tiling, results.out, warp - 8);
  } else if (warp >= 4) {
    weigh(shared, batch, formula, tiling, results.lse, warp - 4);
  } else {
    give_registers<48>();
    if (warp == 0)
      shared.queue.deal(batch, tiling, [&](u32 n, const Job& job) {
        load_queries(shared.q, shared.q_ring, n, q, tiling, job);
      });
    else if (warp <= LOADERS)
      load_tiles(shared.tiles, shared.ring, shared.queue, cache, batch, tiling, warp - 1,
                 warp == 1);
  }
}
