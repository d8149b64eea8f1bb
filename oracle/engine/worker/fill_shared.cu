// Leaves `word` in the shared memory of each multiprocessor, for the next kernel to find.
extern "C" __global__ void fill_shared(int* anchor, unsigned word, int words) {
    extern __shared__ unsigned cells[];
    volatile unsigned* kept = cells;  // or the compiler drops stores that nothing reads
    for (int i = threadIdx.x; i < words; i += blockDim.x) kept[i] = word;
}
