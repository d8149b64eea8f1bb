// From global memory into tiles. Keys that must not be read become zeros, since a weight of 0
// would not stop a NaN in V.
#pragma once
#include "jobs.cuh"
#include "wgmma.cuh"

// The copy engine takes the job's tokens and heads as one box. Rows that belong to the next
// sequence come along, and their results are dropped.
template <class AnyTile, class AnyRing>
inline void load_queries(AnyTile& tile, AnyRing& ring, u32 n, const TensorMap& q,
                         const Tiling& tiling, const Job& job) {
  const int panel = my_lane();
  if (panel < AnyTile::PANELS) prefetch_box(q, 0, job.token, job.head, panel * PANEL);
  Barrier& filled = ring.reserve(n);
  filled.announce(int(tiling.tokens) * int(tiling.heads) * AnyTile::PANELS * 128);
  if (panel < AnyTile::PANELS)
    copy_box(tile.address(0, panel), q, 0, job.token, job.head, panel * PANEL, filled);
}

// Where a key of the job's sequence is.
struct Slot {
  int page = 0, row = -BOX;  // by default outside the cache

  Slot() = default;
  Slot(const Batch& batch, const Tiling& tiling, const Job& job, u32 key)
      : page(batch.block_table[job.seq * batch.table_stride + key / u32(tiling.page_size)]),
        row(key % u32(tiling.page_size)) {}
};

#if BY_TMA
// A cache of 16-bit numbers in aligned rows, whose pages are whole boxes.
struct Source {
  TensorMap boxes, rows;  // for copies of BOX keys, and of one

  // Warp `rank` of the LOADERS copies its share of the panels of the keys from `first` on.
  template <class AnyTile, class AnyRing>
  void load(AnyTile& tile, AnyRing& ring, u32 n, const Batch& batch, const Tiling& tiling,
            const Job& job, int first, int rank) const {
    constexpr int PANELS = AnyTile::PANELS / LOADERS;
    static_assert(PANELS * LOADERS == AnyTile::PANELS && PANELS * KEYS / BOX <= 32);
    // Each of the first threads has a panel of a box, and finds its page before the tile is free.
    const int box = my_lane() / PANELS * BOX, key = first + box;
    const bool used = box < KEYS && key < job.stop;
    const bool cut = used && (key < job.start || key + BOX > job.stop);
    const Slot slot = used ? Slot(batch, tiling, job, key) : Slot();
    const int head = job.kv_head, panel = rank * PANELS + my_lane() % PANELS;
    Barrier& filled = ring.reserve(n);
    filled.announce(sizeof(tile) / LOADERS);
    if (box < KEYS && !cut)
      copy_box(tile.address(box, panel), boxes, slot.page, slot.row, head, panel * PANEL, filled);

    // A box at an end of the keys goes row by row, and unused rows come from outside the cache.
    for (u32 left = __ballot_sync(WHOLE_WARP, cut); left; left &= left - 1) {
      const auto theirs = [&](int x) { return __shfl_sync(WHOLE_WARP, x, __ffs(left) - 1); };
      const int to = theirs(box) + my_lane(), row = theirs(slot.row) + my_lane();
      const int page = theirs(slot.page), at = theirs(panel);
      const bool counts = job.start <= first + to && first + to < job.stop;
      if (my_lane() < BOX)
        copy_box(tile.address(to, at), rows, page, counts ? row : -1, head, at * PANEL, filled);
    }
  }
};
#else
// Any other cache is copied by threads. Eight share a key, and each has a chunk of every panel.
struct Source {
  using Stored = CACHE_DTYPE;
  static constexpr int STEP = 4 * LOADERS, STEPS = ceil_div(KEYS, STEP);
  KeyCache<const Stored, false> cache;

  // The thread's first chunk of a key, and how many lanes there are from that on.
  struct Key {
    const Stored* data;
    int lanes;
  };

  template <class AnyTile, class AnyRing>
  void load(AnyTile& tile, AnyRing& ring, u32 n, const Batch& batch, const Tiling& tiling,
            const Job& job, int first, int rank) const {
    // In step s a warp has four keys, from row s STEP + 4 rank on. It looks them all up at once.
    const auto look_up = [&](int step) -> i64 {
      const int row = (step + my_lane() / 4) * STEP + 4 * rank + my_lane() % 4, key = first + row;
      if (row >= KEYS || key < job.start || key >= job.stop) return -1;
      const Slot slot(batch, tiling, job, key);
      return cache.at(slot.page, slot.row) - cache.data;
    };
    const i64 early = look_up(0), late = look_up(8);
    const Stored* head = cache.from(job.kv_head, first_lane()).data;
    const auto key_at = [&](int step) -> Key {
      const i64 at = __shfl_sync(WHOLE_WARP, step < 8 ? early : late, 4 * step + my_lane() / 8);
      return {head + max(at, i64(0)), at < 0 ? 0 : int(tiling.head_size) - first_lane()};
    };
    Barrier& filled = ring.reserve(n);
    if constexpr (ALIGNED && same<Stored, Element>) copy(tile, key_at, 4 * rank + my_lane() / 8);
    else convert(tile, key_at, 4 * rank + my_lane() / 8);
    fence_async();
    filled.arrive();
  }

  static int first_lane() { return my_lane() % 8 * 8; }

  // Whole chunks need no registers, so all of them can be under way at once.
  template <class AnyTile, class Finder>
  static void copy(AnyTile& tile, Finder key_at, int top) {
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      const Key key = key_at(step);
      const int row = top + step * STEP;
      if (row >= KEYS) break;
#pragma unroll
      for (int lane = 0; lane < AnyTile::PANELS * PANEL; lane += PANEL)
        copy_chunk(&tile.chunk(row, first_lane() + lane), key.data + lane, lane < key.lanes);
    }
    await_chunks();
  }

  // 8-bit codes, and rows that are not aligned, go through 16 registers at a time.
  template <class AnyTile, class Finder>
  static void convert(AnyTile& tile, Finder key_at, int top) {
    constexpr int PANELS = AnyTile::PANELS, ROWS = ALIGNED ? 8 / PANELS : 1;
#pragma unroll 1
    for (int step = 0; step < STEPS; step += ROWS) {
      Chunk<Stored> chunks[ROWS][PANELS];
#pragma unroll
      for (int r = 0; r < ROWS; ++r) {
        const Key key = key_at(step + r);
#pragma unroll
        for (int i = 0; i < PANELS; ++i)
          chunks[r][i] = Chunk<Stored>::load<ALIGNED>(key.data + i * PANEL, key.lanes - i * PANEL);
      }
#pragma unroll
      for (int i = 0; i < ROWS * PANELS; ++i) {
        const Chunk<Stored>& c = chunks[i / PANELS][i % PANELS];
        if (const int row = top + (step + i / PANELS) * STEP; row < KEYS)
          tile.chunk(row, first_lane() + i % PANELS * PANEL) = {
              {c.pair<Element>(0), c.pair<Element>(1), c.pair<Element>(2), c.pair<Element>(3)}};
      }
    }
  }
};
#endif

// A loading warp's whole task: each tile of each job goes to the ring's next buffer. One of a
// block's loaders `reports` its progress to the dealer.
template <class AnyTile, int N>
inline void load_tiles(AnyTile* tiles, Ring<N>& ring, JobQueue& queue, const Source& cache,
                       const Batch& batch, const Tiling& tiling, int rank, bool reports) {
  u32 n = 0;
  queue.work([&](u32, const Job& job) {
    for (int tile = 0; tile < job.tiles; ++tile, ++n) {
      if (reports) queue.report(job, tile);
      cache.load(tiles[n % N], ring, n, batch, tiling, job, job.first + tile * KEYS, rank);
    }
  });
}
