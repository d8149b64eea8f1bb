// The instructions that C++ cannot spell. They stand in for CUDA's headers, which need a toolkit.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;

// 16 bytes that are read once: they stay out of L1, and L2 fetches their whole line.
inline void load_streaming(u32* words, const void* address) {
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(address));
}

// From sm_90 on, a kernel that is launched `early` may start once every block of the kernel before
// it has allowed that. It must wait for that kernel before it reads its results.
inline void allow_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
inline void await_last_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

inline float float_of_half(u16 bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

// Two floats, rounded to the nearest float16 or bfloat16, in one word.
template <bool BFLOAT>
inline u32 round_pair(float low, float high) {
  u32 pair;
  if constexpr (BFLOAT) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// From sm_89 on.
inline u32 halves_of_e4m3(u16 codes) {
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
  return pair;
}

// a * b + c on pairs of float16.
inline u32 fma_halves(u32 a, u32 b, u32 c) {
  asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  return c;
}

// A warp holds an 8 x 8 matrix of 16-bit numbers in one word a thread: thread 4r + c has row r,
// columns 2c and 2c + 1. This is the same thread's word of the transpose.
inline u32 transposed(u32 word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

// C[16, 8] += A[16, 16] B[16, 8] on a tensor core, in the 8 x 8 matrices above. `a` is A's top
// left, bottom left, top right and bottom right; b0 and b1 are B's top and bottom, transposed;
// `c` is the thread's two columns of C's top, then of its bottom.
template <bool BFLOAT>
inline void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#define MMA(TYPE)                                                                  \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 "      \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"   \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                    \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (BFLOAT) MMA("bf16");
  else MMA("f16");
#undef MMA
}
