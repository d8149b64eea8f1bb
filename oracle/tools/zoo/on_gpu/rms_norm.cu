// RMS norm on a persistent grid: each block takes one row after another.
constexpr int THREADS = 256;

__device__ float sum_of_squares(const float* x, int width) {
  float sum = 0;
  const int fours = width % 4 == 0 ? width / 4 : 0;
  for (int i = threadIdx.x; i < fours; i += THREADS) {
    const float4 four = reinterpret_cast<const float4*>(x)[i];
    sum += four.x * four.x + four.y * four.y + four.z * four.z + four.w * four.w;
  }
  for (int i = 4 * fours + threadIdx.x; i < width; i += THREADS) sum += x[i] * x[i];
  return sum;
}

extern "C" __global__ void rms_norm(float* out, const float* x, const float* weight,
                                    long long rows, int width, float eps) {
  __shared__ volatile float partial[THREADS];
  const int thread = threadIdx.x;
  for (long long row = blockIdx.x; row < rows; row += gridDim.x) {
    partial[thread] = sum_of_squares(x + row * width, width);
    __syncthreads();  // every thread's part is there
    if (thread < 32) {
      for (int step = THREADS / 2; step > 0; step /= 2) {
        for (int i = thread; i < step; i += 32) partial[i] += partial[i + step];
        __syncwarp();
      }
    }
    __syncthreads();  // the sum is there
    const float inverse_rms = rsqrtf(partial[0] / width + eps);
    __syncthreads();  // every thread has read it
    for (int i = thread; i < width; i += THREADS)
      out[row * width + i] = x[row * width + i] * inverse_rms * weight[i];
  }
}
