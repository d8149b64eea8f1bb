// The arguments that all attention kernels share.
#pragma once
#include "memory.cuh"

using Element = DTYPE;
constexpr bool BFLOAT = same<Element, bfloat16>;

#define MINUS_INFINITY __uint_as_float(0xff800000)

struct Batch {
  const int* block_table;
  i64 table_stride;
  const int *seq_lens, *query_start;  // without `query_start`, each sequence has one query
  i64 seqs, tokens, q_heads, kv_heads, window;
};

struct Formula {
  const float *alibi_slopes, *sinks;  // null for none
  float scale, softcap, v_scale;      // `scale` includes K's, and a softcap of 0 is none
  float eps;                          // added to each denominator
};

struct Results {
  Rows<Element> out;
  float* lse;  // [tokens, q_heads], or null
};

// The thread's place in a tensor core's 8 x 8 matrix: its row, and its pair of columns.
inline int my_row() { return threadIdx.x % 32 / 4; }
inline int my_pair() { return threadIdx.x % 4; }

// The shuffle tells the compiler that the threads of a warp all take the same branches.
inline u32 my_warp() { return __shfl_sync(WHOLE_WARP, threadIdx.x / 32, 0); }
