// target[j] = source[i] for each pair (i, j) of pages.
//
// Compiled for BYTES: the size of a word, which divides every address, stride and row.
#include "memory.cuh"

struct alignas(BYTES) Word {
  u8 bytes[BYTES];
};

// [pages, outer, middle, inner, row], in words.
struct Pool {
  Word* data;
  i64 pages, page_stride, strides[3];
};

struct PageShape {
  i64 words, sizes[3];  // of the middle and inner axes, and of a row
};

// Each thread moves one word, and `blocks` blocks move a page.
extern "C" __global__ void copy_pages(Pool source, Pool target, const i64* pairs, PageShape shape,
                                      u32 blocks) {
  const i64* pair = pairs + 2 * i64(blockIdx.x / blocks);
  u32 rest = blockIdx.x % blocks * blockDim.x + threadIdx.x;
  if (rest >= shape.words) return;
  assert(0 <= pair[0] && pair[0] < source.pages && 0 <= pair[1] && pair[1] < target.pages);
  const Word* from = source.data + pair[0] * source.page_stride;
  Word* to = target.data + pair[1] * target.page_stride;
  i64 from_stride = 1, to_stride = 1;
#pragma unroll
  for (int axis = 2; axis >= 0; --axis) {
    const u32 size = shape.sizes[axis], index = rest % size;
    from += index * from_stride, to += index * to_stride, rest /= size;
    from_stride = source.strides[axis], to_stride = target.strides[axis];
  }
  to[rest * to_stride] = from[rest * from_stride];
}
