// The kernel for any dtype, strides and range, which reads one element at a time.
#pragma once

#include "finish.cuh"

namespace layerscope::cuda {

template <class Real>
__device__ __forceinline__ void summarize_carefully(const CarefulJob& job) {
  constexpr bool kFloat64 = sizeof(Real) == 8;
  const Request& request = job.destination.request;
  if (request.switched_off()) return;
  const Tables tables(job.destination);
  tables.clear();
  const Range<Real> range(request.lo, request.hi, request.bins);
  const Dtype dtype = kFloat64 ? Dtype::kFloat64 : job.layout.dtype;
  const float factor = request.factor();
  Sums sums = Sums::empty(kFloat64);
#pragma unroll 1
  for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < job.layout.elements;
       i += gridDim.x * kThreads) {
    count_value(read_scaled(dtype, job.layout.address(i), factor), range, sums, tables);
  }
  finish(job.destination, tables, sums, kFloat64);
}

}  // namespace layerscope::cuda
