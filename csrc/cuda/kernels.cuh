// The kernels: each block counts its share, and the last one to finish merges the moments.
#pragma once

#include <cuda/atomic>

#include "run.cuh"

namespace layerscope::cuda {

constexpr int kTile = kThreads * kRun;  // the values that a block reads at a time

struct Job {
  Layout layout;
  Request request;
  Row* row;
  Scratch* scratch;
  int hist_copies;
  int64_t head;   // elements before the first aligned packet
  int64_t tiles;  // whole tiles after the head; what remains is read element by element
};

// The start of a block's shared memory. The tables follow.
struct Exchange {
  Sums sums[kThreads / 2];
  bool is_last;
};

extern __shared__ uint4 shared_memory[];

__device__ __forceinline__ Exchange& exchange() {
  return *reinterpret_cast<Exchange*>(shared_memory);
}

__device__ __forceinline__ Tables cleared_tables(const Job& job) {
  const Tables tables(reinterpret_cast<unsigned*>(&exchange() + 1), job.request.bins,
                      job.hist_copies);
  tables.clear();
  __syncthreads();
  return tables;
}

// Leaves the whole block's sums in thread 0, merged in a fixed order.
__device__ __forceinline__ void reduce(Sums& sums) {
  const int thread = threadIdx.x;
#pragma unroll 1
  for (int half = kThreads / 2; half > 0; half /= 2) {
    if (thread >= half && thread < 2 * half) exchange().sums[thread - half] = sums;
    __syncthreads();
    if (thread < half) sums.merge(exchange().sums[thread]);
    __syncthreads();
  }
}

__device__ __forceinline__ void finish(const Job& job, const Tables& tables, Sums sums) {
  reduce(sums);  // its barriers also complete the tables
  tables.flush(job.row, job.layout.repeats);

  if (gridDim.x > 1) {
    if (threadIdx.x == 0) {
      sums.recenter();
      job.scratch->partials[blockIdx.x] = sums;
      ::cuda::atomic_ref<unsigned, ::cuda::thread_scope_device> ticket(job.scratch->ticket);
      exchange().is_last = ticket.fetch_add(1, ::cuda::memory_order_acq_rel) == gridDim.x - 1;
      if (exchange().is_last) ticket.store(0, ::cuda::memory_order_relaxed);
    }
    __syncthreads();
    if (!exchange().is_last) return;
    sums = Sums::empty(job.layout.dtype == Dtype::kFloat64);
    for (unsigned block = threadIdx.x; block < gridDim.x; block += kThreads) {
      sums.merge(job.scratch->partials[block]);
    }
    reduce(sums);
  }
  if (threadIdx.x == 0) job.row->moments.merge(sums.moments(job.layout.repeats));
}

__device__ __forceinline__ bool switched_off(const Job& job) {
  return job.request.enabled && !*job.request.enabled;
}

__device__ __forceinline__ float factor_of(const Job& job) {
  return job.request.factor ? *job.request.factor : 1.0f;
}

__device__ __forceinline__ int64_t grid_thread() {
  return int64_t{blockIdx.x} * kThreads + threadIdx.x;
}
__device__ __forceinline__ int64_t grid_threads() { return int64_t{gridDim.x} * kThreads; }

// Any dtype, strides and range, one element at a time.
template <class Real>
__global__ void __launch_bounds__(kThreads, 2) careful_kernel(const __grid_constant__ Job job) {
  if (switched_off(job)) return;
  const Tables tables = cleared_tables(job);
  const Range<Real> range(job.request.lo, job.request.hi, job.request.bins);
  const float factor = factor_of(job);
  Sums sums = Sums::empty(job.layout.dtype == Dtype::kFloat64);
  for (int64_t i = grid_thread(); i < job.layout.elements; i += grid_threads()) {
    count_value(read_scaled(job.layout.dtype, job.layout.address(i), factor), range, sums, tables);
  }
  finish(job, tables, sums);
}

// float32, bfloat16 and float16, in one run (kFlat) or in rows that are whole aligned packets.
template <Dtype kDtype, bool kFlat>
__global__ void __launch_bounds__(kThreads, 2)
    packet_kernel(const __grid_constant__ Job job, const Range<float> range,
                  const Divider divider) {
  constexpr int kValues = kPacketValues<kDtype>;
  constexpr int kSize = sizeof(Packet) / kValues;
  if (switched_off(job)) return;
  const Tables tables = cleared_tables(job);
  const float factor = factor_of(job);
  Sums sums = Sums::empty();
  RunTotals totals;

  const auto address = [&](int64_t index) {
    return kFlat ? job.layout.data + index * kSize : job.layout.address(index);
  };
  const auto add_carefully = [&](int64_t index) {
    count_value(read_float(kDtype, address(index)) * factor, range, sums, tables);
  };

  for (int64_t tile = blockIdx.x; tile < job.tiles; tile += gridDim.x) {
    // Neighbouring threads read neighbouring packets, and all of a run's loads are in flight.
    const int64_t first = job.head + tile * kTile + threadIdx.x * kValues;
    float x[kRun];
#pragma unroll
    for (int i = 0; i < kRun; i += kValues) {
      unpack<kDtype>(__ldg(reinterpret_cast<const Packet*>(address(first + i * kThreads))), x + i);
    }
    if (factor != 1) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) x[i] *= factor;
    }
    if (add_run(x, range, divider, tables, sums, totals)) continue;
#pragma unroll 1
    for (int i = 0; i < kRun; ++i)
      add_carefully(first + (i - i % kValues) * kThreads + i % kValues);
  }

  const int64_t tiled = job.tiles * kTile;
  for (int64_t i = grid_thread(); i < job.layout.elements - tiled; i += grid_threads()) {
    add_carefully(i < job.head ? i : i + tiled);
  }
  totals.finish(sums, tables);
  finish(job, tables, sums);
}

}  // namespace layerscope::cuda
