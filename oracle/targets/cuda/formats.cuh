// Number formats, under torch's names.
#pragma once
#include "ptx.cuh"

struct float32 { u32 bits; };
struct bfloat16 { u16 bits; };
struct float16 { u16 bits; };
struct float8_e4m3fn { u8 bits; };
struct float8_e5m2 { u8 bits; };
struct int8 { u8 bits; };

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;

inline float to_float(float32 x) { return __uint_as_float(x.bits); }
inline float to_float(bfloat16 x) { return __uint_as_float(u32(x.bits) << 16); }
inline float to_float(float16 x) { return float_of_half(x.bits); }

// The code of the nearest 8-bit float, with ties to even. It saturates, and NaN stays NaN.
template <int MANTISSA, int BIAS>
inline u8 nearest_float8(float x, float largest) {
  constexpr int DROPPED = 23 - MANTISSA;
  constexpr u32 LEAST_NORMAL = (128 - BIAS) << 23;
  const float size = fminf(fabsf(x), largest);
  const u32 bits = __float_as_uint(size);
  const u32 rounded = bits + (1 << (DROPPED - 1)) - 1 + (bits >> DROPPED & 1);
  const u32 normal = (rounded - ((127 - BIAS) << 23)) >> DROPPED;
  const u32 subnormal = __float2int_rn(size * (1 << (BIAS - 1 + MANTISSA)));
  const u32 code = x != x ? 0x7f : bits < LEAST_NORMAL ? subnormal : normal;
  return code | (__float_as_uint(x) >> 24 & 0x80);
}

template <class T>
inline T from_float(float x) {
  if constexpr (same<T, float32>) return {__float_as_uint(x)};
  else if constexpr (same<T, float8_e4m3fn>) return {nearest_float8<3, 7>(x, 448)};
  else if constexpr (same<T, float8_e5m2>) return {nearest_float8<2, 15>(x, 57344)};
  else if constexpr (same<T, int8>) return {u8(min(max(__float2int_rn(x), -128), 127))};
  else return {u16(round_pair<same<T, bfloat16>>(x, 0))};
}

// Codes 2i and 2i + 1 of a word as two float16, exactly.
template <class Code>
inline u32 halves_of(u32 word, int i) {
  const u32 high = __byte_perm(word, 0, i ? 0x3424 : 0x1404);  // each in the high byte of its half
  if constexpr (same<Code, float8_e5m2>) {
    return high;
  } else if constexpr (same<Code, int8>) {  // the float16 1024 + n has the bits 0x6400 + n
    const u32 shifted = __byte_perm(word ^ 0x80808080, 0x64, i ? 0x4342 : 0x4140);
    return fma_halves(shifted, /* 1 */ 0x3c003c00, /* -1152 */ 0xe480e480);
  } else {
#if __CUDA_ARCH__ >= 890
    return halves_of_e4m3(word >> 16 * i);
#else  // The exponent gains a bit, which only NaN sets, and its bias grows by 8.
    const u32 size = high & 0x7f007f00, is_nan = (size + 0x01000100) & 0x80008000;
    const u32 moved = (high & 0x80008000) | (size | is_nan) >> 1;
    return fma_halves(moved, /* 256 */ 0x5c005c00, /* -0 */ 0x80008000);
#endif
  }
}
