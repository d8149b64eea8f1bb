// Products by a warpgroup of four warps (wgmma), and the tiles of shared memory that they read.
//
// A product has 64 rows, 16 for each warp. Of its N columns a thread holds N / 2 sums: entry
// 4j + 2h + c is column 8j + 2 my_pair() + c of the warp's row my_row() + 8h. Rounded in pairs,
// eight such entries are the thread's part of the left operand of a further product.
#pragma once
#include "async.cuh"

constexpr int PANEL = 64;  // lanes, which are 128 bytes

// A matrix of 16-bit numbers, cut into panels of 64 lanes. Within a row of a panel, the chunks of
// 16 bytes are swizzled by the row's number, so that a column is spread over all the banks.
template <int HEIGHT, int LANES>
struct alignas(1024) Tile {
  static constexpr int PANELS = LANES / PANEL;
  Chunk<Element> chunks[PANELS][HEIGHT][8];

  Chunk<Element>& chunk(int row, int lane) {
    return chunks[lane / PANEL][row][(lane / 8 ^ row) & 7];
  }
  u32 address(int row, int panel) const { return shared_address(chunks[panel][row]); }

  // How wgmma finds the part from this row and lane on, in units of 16 bytes: its address, the
  // steps to the next panel and to the next 8 rows, and the kind of swizzle.
  i64 descriptor(u32 row, u32 lane) const {
    const u32 start = shared_address(this) / 16 % 0x4000 + (8 * HEIGHT << 16);
    return i64(64 | 1 << 30) << 32 | start + (lane / PANEL * HEIGHT + row) * 8 + lane % PANEL / 8;
  }

  // A warp's 16 rows from `row` on, and 16 lanes, as a left operand in registers.
  void read(u32* a, int row, int lane) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3])
                 : "r"(my_chunk(row, lane)) : "memory");
  }
  void write(const u32* a, int row, int lane) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0, %1, %2, %3};"
                 ::"r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(my_chunk(row, lane)) : "memory");
  }
  u32 my_chunk(int row, int lane) {
    return shared_address(&chunk(row + my_lane() % 16, lane + my_lane() / 16 * 8));
  }
};

// Products run in the background, in batches. Their registers must be left alone until they end.
inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Keeps the compiler from moving the uses of these sums across this point.
template <int N>
inline void pin(float (&sums)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

// Wait for the batch that makes `sums`, after which LATER more have been committed.
template <int LATER, int N>
inline void await_products(float (&sums)[N]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LATER) : "memory");
  pin(sums);
}

// The instruction names each register, so its text is put together for each number of sums.
#define SUMS_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
                "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define SUMS_40 SUMS_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define SUMS_64 SUMS_40 ", %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, " \
                        "%52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define BIND_8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                  "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define BIND_32 BIND_8(0), BIND_8(8), BIND_8(16), BIND_8(24)
#define BIND_40 BIND_32, BIND_8(32)
#define BIND_64 BIND_40, BIND_8(40), BIND_8(48), BIND_8(56)
#define TYPES_bfloat16 "bf16.bf16"
#define TYPES_float16 "f16.f16"
#define JOINED(a, b) a##b
#define TYPES(dtype) JOINED(TYPES_, dtype)
#define OPENING(COLUMNS, COUNT) \
  "wgmma.mma_async.sync.aligned.m64n" #COLUMNS "k16.f32." TYPES(DTYPE) " {" SUMS_##COUNT "}, "
// The arguments after the first are the numbers of the operands that follow the sums.
#define WGMMA(COLUMNS, B, PLUS, TURN, A0, A1, A2, A3)                                          \
  if constexpr (N == COLUMNS && same<Left, i64>)                                               \
    asm volatile(OPENING(COLUMNS, B) "%" #A0 ", %" #B ", %" #PLUS ", 1, 1, 0, %" #TURN ";"     \
                 : BIND_##B : "l"(b), "n"(+ADD), "n"(+!TRANSPOSED), "l"(a));                   \
  else if constexpr (N == COLUMNS)                                                             \
    asm volatile(OPENING(COLUMNS, B) "{%" #A0 ", %" #A1 ", %" #A2 ", %" #A3 "}, %" #B ", %"    \
                 #PLUS ", 1, 1, %" #TURN ";"                                                   \
                 : BIND_##B : "l"(b), "n"(+ADD), "n"(+!TRANSPOSED),                            \
                              "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));

// d[64, N] = a[64, 16] b[16, N], plus d if ADD. `b` is the descriptor of a tile, which holds b's
// columns as its rows if TRANSPOSED. `a` is a descriptor too, or points at four registers.
template <int N, bool TRANSPOSED, bool ADD, class Left>
inline void product(float* d, Left a, i64 b) {
  static_assert(N == 64 || N == 80 || N == 128);
  WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
  WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
  WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
}

// A warpgroup's 64 queries, from row `top` of a tile on. If HELD, they are copied to
// registers, which spares shared memory from being read for them again with each tile of keys.
template <bool HELD, class AnyTile>
class Queries {
  const AnyTile& tile;
  const u32 top;
  u32 held[AnyTile::PANELS * PANEL / 4];

 public:
  Queries(AnyTile& tile, u32 warp) : tile(tile), top(warp / 4 * 64) {
#pragma unroll
    for (int i = 0; i < AnyTile::PANELS * 4; ++i)
      if constexpr (HELD) tile.read(held + 4 * i, 16 * warp, 16 * i);
  }

  // Start scores = q k^T.
  template <int HEIGHT, int LANES>
  void start_scores(float (&scores)[HEIGHT / 2], const Tile<HEIGHT, LANES>& keys) const {
    begin_products();
    step<HEIGHT, false>(scores, 0, keys.descriptor(0, 0));
#pragma unroll
    for (int lane = 16; lane < LANES; lane += 16)
      step<HEIGHT, true>(scores, lane, keys.descriptor(0, lane));
    commit_products();
  }

 private:
  template <int N, bool ADD>
  void step(float* scores, int lane, i64 keys) const {
    if constexpr (HELD) product<N, true, ADD>(scores, held + lane / 4, keys);
    else product<N, true, ADD>(scores, tile.descriptor(top, lane), keys);
  }
};

// Start totals += weights v, for the lanes of `values` from `first` on. `weights(key)` is the left
// operand for the 16 keys from that one on.
template <int N, int HEIGHT, int LANES, class Left>
inline void start_totals(float (&totals)[N], Left weights, const Tile<HEIGHT, LANES>& values,
                         u32 first = 0) {
  constexpr int STEP = N % 64 ? 64 : 128;
  pin(totals);
  begin_products();
#pragma unroll
  for (int key = 0; key < HEIGHT; key += 16)
#pragma unroll
    for (int lane = 0; lane < 2 * N; lane += STEP)
      product<STEP, false, true>(totals + lane / 2, weights(key),
                                 values.descriptor(key, first + lane));
  commit_products();
}
