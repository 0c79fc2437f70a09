// The channel kernel. Totals change by atomics alone, so streams may share them; the sums of
// squares therefore repeat to rounding, and not to the bit.
#pragma once

#include "kernels.cuh"

namespace layerscope::cuda {

// A block takes a few channels and a slice of their elements at a time. A warp's lanes lie along
// whichever of the two is nearer in memory.
struct ChannelJob {
  ChannelRequest request;
  int block_channels;  // kWarp if the lanes lie along the channels, else kThreads / kWarp
  int64_t groups, slices, slice_elements;
};

// kDtype is that of an aligned tensor, or kFloat64 for any tensor, which is read byte by byte.
template <Dtype kDtype>
__device__ __forceinline__ double read_element(Dtype dtype, const char* source) {
  if (kDtype == Dtype::kFloat32) return *reinterpret_cast<const float*>(source);
  if (kDtype == Dtype::kFloat64) return read_scaled(dtype, source, 1);
  const unsigned short bits = *reinterpret_cast<const unsigned short*>(source);
  return kDtype == Dtype::kFloat16 ? __half2float(__ushort_as_half(bits))
                                   : __uint_as_float(unsigned{bits} << 16);
}

template <Dtype kDtype>
__global__ void __launch_bounds__(kThreads, 2)
    channel_kernel(const __grid_constant__ ChannelJob job) {
  const ChannelRequest& request = job.request;
  const Layout& layout = request.first;
  const int32_t stamp = *request.enabled;
  if (!stamp) return;
  ChannelSums* const shared = reinterpret_cast<ChannelSums*>(shared_memory);
  const int workers = kThreads / job.block_channels;  // for each channel
  const bool across = job.block_channels == kWarp;
  const int member = across ? threadIdx.x % kWarp : threadIdx.x / kWarp;
  const int worker = across ? threadIdx.x / kWarp : threadIdx.x % kWarp;

  for (int64_t item = blockIdx.x; item < job.groups * job.slices; item += gridDim.x) {
    const int64_t channel = item % job.groups * job.block_channels + member;
    int64_t at = item / job.groups * job.slice_elements;
    const int64_t end =
        channel < request.channels ? min(at + job.slice_elements, layout.elements) : 0;
    ChannelSums sums;
    while (at < end) {
      const char* const run = layout.address(at) + channel * request.stride;
      const int64_t length = min(layout.sizes[0] - at % layout.sizes[0], end - at);
#pragma unroll 4
      for (int64_t i = worker; i < length; i += workers)
        sums.add(read_element<kDtype>(layout.dtype, run + i * layout.strides[0]));
      at += length;
    }
    shared[member * workers + worker] = sums;
    __syncthreads();
    if (worker == 0 && end > 0) {
      for (int other = 1; other < workers; ++other) sums.merge(shared[member * workers + other]);
      using Word = unsigned long long;
      ChannelTotals& totals = request.totals[channel];
      atomicAdd(reinterpret_cast<Word*>(&totals.count), Word(sums.count * layout.repeats));
      atomicAdd(reinterpret_cast<Word*>(&totals.finite), Word(sums.finite * layout.repeats));
      atomicAdd(reinterpret_cast<Word*>(&totals.nonzero), Word(sums.nonzero * layout.repeats));
      atomicAdd(&totals.squares, sums.squares * static_cast<double>(layout.repeats));
      if (sums.nonzero) atomicExch(reinterpret_cast<Word*>(&totals.last_active), Word(stamp));
    }
    __syncthreads();
  }
}

}  // namespace layerscope::cuda
