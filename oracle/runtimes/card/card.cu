// The kernels with which the oracle itself works on a card.

// Holds its stream until the host sets flags[0]. If it gives up first, it sets flags[1].
// Naps pass only while this process has the card, so other processes do not use them up.
extern "C" __global__ void oracle_gate(volatile int* flags, int naps, int* unused) {
  while (!flags[0] && naps-- > 0) __nanosleep(10000);
  flags[1] = !flags[0];
}

extern "C" __global__ void oracle_fill_shared(unsigned word, int words, int* unused) {
  extern __shared__ volatile unsigned cells[];
  for (int i = threadIdx.x; i < words; i += blockDim.x) cells[i] = word;
}

// One planted error for each of compute-sanitizer's tools. Each gets one unwritten int.

extern "C" __global__ void oracle_plant_memcheck(int* one) {
  if (threadIdx.x == 0) one[0] = one[8];
}

extern "C" __global__ void oracle_plant_racecheck(int* one) {
  __shared__ volatile int word;
  if (threadIdx.x == 0) word = 1;
  if (threadIdx.x == 32) one[0] = word;
}

extern "C" __global__ void oracle_plant_synccheck(int* one) {
  const unsigned first_two = __ballot_sync(~0u, threadIdx.x < 2);
  if (threadIdx.x <= 2) __syncwarp(first_two);
  one[0] = 0;
}

extern "C" __global__ void oracle_plant_initcheck(int* one) {
  if (threadIdx.x == 0) one[0] += 1;
}
