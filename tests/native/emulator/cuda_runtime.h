// Enough of CUDA to run csrc/cuda unchanged on the CPU: one OS thread for each CUDA thread.
//
// All blocks run at once, and nothing orders them but the kernel's own atomics, so ThreadSanitizer
// sees a missing barrier or a weak ticket. Shared memory starts as garbage and has its exact size.
#pragma once

#include <pthread.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <thread>
#include <vector>

#define __device__
#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
// `extern __shared__ uint4 shared_memory[];` then declares each thread's pointer to its block's.
#define __shared__ thread_local
#define shared_memory (*block_memory)

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

struct dim3 {
  unsigned x;
  dim3(unsigned size = 1) : x(size) {}
};

inline thread_local dim3 threadIdx, blockIdx, gridDim;
inline thread_local pthread_barrier_t* block_barrier;

namespace layerscope::cuda {
thread_local uint4 (*block_memory)[];
}

using std::max;
using std::min;

inline void __syncthreads() { pthread_barrier_wait(block_barrier); }

template <class T>
T atomicAdd(T* address, T amount) {
  return __atomic_fetch_add(address, amount, __ATOMIC_RELAXED);
}

inline void atomicAdd(double* address, double amount) {
  double old, sum;
  __atomic_load(address, &old, __ATOMIC_RELAXED);
  do sum = old + amount;
  while (!__atomic_compare_exchange(address, &old, &sum, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
}

template <class T>
T atomicExch(T* address, T value) {
  return __atomic_exchange_n(address, value, __ATOMIC_RELAXED);
}

inline uint4 __ldg(const uint4* address) {
  if (reinterpret_cast<uintptr_t>(address) % 16) abort();  // as a GPU would
  return *address;
}

inline char* shared_start() { return reinterpret_cast<char*>(layerscope::cuda::block_memory); }
inline size_t __cvta_generic_to_shared(const void* pointer) {
  return static_cast<const char*>(pointer) - shared_start();
}
inline void* __cvta_shared_to_generic(size_t address) { return shared_start() + address; }

inline unsigned __dp4a(unsigned a, unsigned b, unsigned sum) {
  for (int shift = 0; shift < 32; shift += 8) sum += (a >> shift & 0xff) * (b >> shift & 0xff);
  return sum;
}

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }

inline float __fmul_rz(float a, float b) {
  const double exact = double{a} * b;
  const float nearest = static_cast<float>(exact);
  return std::abs(nearest) > std::abs(exact) ? std::nextafter(nearest, 0.0f) : nearest;
}

enum cudaError_t { cudaSuccess, cudaErrorInvalidValue };
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount };
enum cudaStreamCaptureMode { cudaStreamCaptureModeRelaxed };
using cudaStream_t = struct Stream*;
struct cudaFuncAttributes {};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

inline cudaError_t answer(int* target, int value) { return *target = value, cudaSuccess; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "invalid launch"; }
inline cudaError_t cudaGetDevice(int* device) { return answer(device, 0); }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) {
  return cudaSuccess;
}
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  return answer(value, 2);
}

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel) {
  return cudaSuccess;
}

template <class Kernel>
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Kernel, int, size_t) {
  return answer(blocks, 1);
}

// Starting a thread under a sanitizer costs far more than a kernel does, so they are kept. The
// barriers around a launch order it against the host and the next launch, as a stream does.
class Device {
 public:
  static constexpr unsigned kBlocks = 2, kBlockThreads = 256;

  Device() {
    pthread_barrier_init(&all_, nullptr, kBlocks * kBlockThreads + 1);
    pthread_barrier_init(&done_, nullptr, kBlocks * kBlockThreads + 1);
    for (unsigned block = 0; block < kBlocks; ++block) {
      pthread_barrier_init(&barriers_[block], nullptr, kBlockThreads);
      for (unsigned thread = 0; thread < kBlockThreads; ++thread) {
        std::thread([=] { serve(block, thread); }).detach();
      }
    }
  }

  void run(const cudaLaunchConfig_t& config, std::function<void()> kernel) {
    grid_ = config.gridDim;
    kernel_ = kernel;
    for (void*& memory : memory_)
      memory = memset(malloc(config.dynamicSmemBytes), 0xab, config.dynamicSmemBytes);
    pthread_barrier_wait(&all_);
    pthread_barrier_wait(&done_);
    for (void* memory : memory_) free(memory);
  }

 private:
  void serve(unsigned block, unsigned thread) {
    threadIdx = thread;
    blockIdx = block;
    block_barrier = &barriers_[block];
    while (true) {
      pthread_barrier_wait(&all_);
      gridDim = grid_;
      layerscope::cuda::block_memory = static_cast<uint4(*)[]>(memory_[block]);
      if (block < grid_.x) kernel_();
      pthread_barrier_wait(&done_);
    }
  }

  pthread_barrier_t all_, done_, barriers_[kBlocks];
  void* memory_[kBlocks];
  dim3 grid_;
  std::function<void()> kernel_;
};

inline Device& emulated_device() {
  static Device* const device = new Device;
  return *device;
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments... arguments) {
  if (config->gridDim.x < 1 || config->gridDim.x > Device::kBlocks ||
      config->blockDim.x != Device::kBlockThreads || config->dynamicSmemBytes > 48 << 10) {
    return cudaErrorInvalidValue;
  }
  emulated_device().run(*config, [&] { kernel(arguments...); });
  return cudaSuccess;
}
