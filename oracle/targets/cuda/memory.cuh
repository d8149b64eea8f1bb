// How tensors are addressed, and moved in chunks. Every offset has 64 bits.
#pragma once
#include "formats.cuh"

constexpr u32 WHOLE_WARP = 0xffffffff;

template <class Integer>
constexpr Integer ceil_div(Integer a, int b) { return (a + b - 1) / b; }

inline i64 thread_in_grid() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }

// [tokens, heads, lanes]
template <class T>
struct Rows {
  T* data;
  i64 token_stride, head_stride;

  T* at(i64 token, int head) const { return data + token * token_stride + head * head_stride; }
};

// [pages, rows, heads, lanes] in any layout. Lanes lie in runs of TOGETHER, or in one if it is 0.
template <class T, int TOGETHER>
struct Cache {
  T* data;
  i64 page_stride, row_stride, head_stride, run_stride;

  T* at(u32 page, u32 row) const { return data + (page * page_stride + row * row_stride); }

  // The same cache, starting at this head and lane.
  Cache from(u32 head, u32 lane) const {
    return {data + (head * head_stride + offset(lane)), page_stride, row_stride, 0, run_stride};
  }
  i64 offset(u32 lane) const {
    if constexpr (TOGETHER == 0) return lane;
    else return lane / TOGETHER * run_stride + lane % TOGETHER;
  }
};

// NHD keeps a head together. The x-packed layout cuts K into runs of 16 bytes, and transposes V.
template <class T, bool PACKED> using KeyCache = Cache<T, PACKED ? 16 / sizeof(T) : 0>;
template <class T, bool PACKED> using ValueCache = Cache<T, PACKED ? 1 : 0>;

// N elements in registers. In memory they are `step` apart, and only the first `count` exist.
// WIDE promises that they are adjacent and aligned, and that all of them exist or none.
// ONCE says that nobody reads them again soon.
template <class T, int N = 8>
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Chunk {
  static constexpr int PER_WORD = 4 / sizeof(T), BITS = 8 * sizeof(T);
  u32 words[N / PER_WORD];

  T operator[](int i) const { return {decltype(T::bits)(words[i / PER_WORD] >> shift(i))}; }

  // Element i must be 0 so far.
  void put(int i, T x) { words[i / PER_WORD] |= u32(x.bits) << shift(i); }

  template <bool WIDE, bool ONCE = false>
  static Chunk load(const T* from, int count, i64 step = 1) {
    Chunk chunk = {};
    if constexpr (WIDE && ONCE && sizeof(Chunk) == 16) {
      if (count > 0) load_streaming(chunk.words, from);
    } else if constexpr (WIDE) {
      if (count > 0) chunk = *reinterpret_cast<const Chunk*>(from);
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i)
        if (i < count) chunk.put(i, from[i * step]);
    }
    return chunk;
  }

  template <bool WIDE>
  void store(T* to, int count, i64 step = 1) const {
    if constexpr (WIDE) {
      if (count > 0) *reinterpret_cast<Chunk*>(to) = *this;
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i)
        if (i < count) to[i * step] = (*this)[i];
    }
  }

  // Elements 2i and 2i + 1 in the 16-bit format `To`, which is T or holds every T.
  template <class To>
  u32 pair(int i) const {
    if constexpr (same<T, To>) {
      return words[i];
    } else {
      const u32 halves = halves_of<T>(words[i / 2], i % 2);
      if constexpr (same<To, float16>) return halves;
      else return round_pair<true>(float_of_half(halves), float_of_half(halves >> 16));
    }
  }

  // Element i of this and of `other`, likewise.
  template <class To>
  u32 beside(const Chunk& other, int i) const {
    if constexpr (same<To, bfloat16> && !same<T, To>) {  // a code fits in the top half of a float
      const auto bits = [i](const Chunk& chunk) {
        return __float_as_uint(float_of_half(chunk.pair<float16>(i / 2) >> i % 2 * 16));
      };
      return __byte_perm(bits(*this), bits(other), 0x7632);
    } else {
      return __byte_perm(pair<To>(i / 2), other.pair<To>(i / 2), i % 2 ? 0x7632 : 0x5410);
    }
  }

  static int shift(int i) { return i % PER_WORD * BITS; }
};
