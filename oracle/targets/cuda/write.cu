// Write new keys and values into their slots of a paged cache.
//
// Compiled for DTYPE, CACHE_DTYPE, HEADS, HEAD, PAGE, X_PACKED, ALIGNED and ABREAST: the tokens
// among which neighbouring threads are spread.
#include "memory.cuh"

using Element = DTYPE;
using Stored = CACHE_DTYPE;

// A chunk is 16 bytes of the input, and so never leaves a run of an x-packed K.
constexpr int LANES = 16 / sizeof(Element), CHUNKS = ceil_div(HEAD, LANES);

// The same bits or, in 8 bits, the codes nearest to x / scale.
template <class From>
inline Chunk<Stored, LANES> stored(Chunk<From, LANES> x, float scale) {
  if constexpr (same<From, Stored>) {
    return x;
  } else {
    Chunk<Stored, LANES> codes = {};
#pragma unroll
    for (int i = 0; i < LANES; ++i) codes.put(i, from_float<Stored>(to_float(x[i]) / scale));
    return codes;
  }
}

// Each thread moves one chunk of K and one of V.
extern "C" __global__ void write_cache(Rows<const Element> key, Rows<const Element> value,
                                       KeyCache<Stored, X_PACKED> k_cache,
                                       ValueCache<Stored, X_PACKED> v_cache, const i64* slots,
                                       i64 tokens, i64 pages, float k_scale, float v_scale) {
  const i64 rank = thread_in_grid() / ABREAST;
  const i64 token = rank / (HEADS * CHUNKS) * ABREAST + threadIdx.x % ABREAST;
  const int chunk = rank % (HEADS * CHUNKS);
  const int head = chunk / CHUNKS, lane = chunk % CHUNKS * LANES, count = HEAD - lane;
  if (token >= tokens) return;
  const i64 slot = slots[token];
  const auto k = Chunk<Element, LANES>::load<ALIGNED>(key.at(token, head) + lane, count);
  const auto v = Chunk<Element, LANES>::load<ALIGNED>(value.at(token, head) + lane, count);
  if (slot < 0) return;
  const i64 page = slot / PAGE, row = slot % PAGE;
  assert(page < pages);
  stored(k, k_scale).store<ALIGNED>(k_cache.from(head, lane).at(page, row), count);
  stored(v, v_scale).store<ALIGNED && !X_PACKED>(v_cache.from(head, lane).at(page, row), count,
                                                 v_cache.offset(1));
}
