// Reads aligned float32, bfloat16 and float16 values, singly or a packet at a time.
#pragma once

#include "jobs.h"
#include "platform.cuh"

namespace layerscope::cuda {

using Packet = uint4;

template <Dtype kDtype>
constexpr int kElementBytes = kDtype == Dtype::kFloat32 ? 4 : 2;

template <Dtype kDtype>
__device__ __forceinline__ float read_element(const char* source) {
  if constexpr (kDtype == Dtype::kFloat32) {
    return __ldg(reinterpret_cast<const float*>(source));
  } else {
    const unsigned short bits = __ldg(reinterpret_cast<const unsigned short*>(source));
    return kDtype == Dtype::kFloat16 ? half_to_float(bits) : __uint_as_float(unsigned{bits} << 16);
  }
}

template <Dtype kDtype>
__device__ __forceinline__ void unpack(Packet packet, float* values) {
  const unsigned words[4] = {packet.x, packet.y, packet.z, packet.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (kDtype == Dtype::kFloat32) {
      values[i] = __uint_as_float(words[i]);
    } else if constexpr (kDtype == Dtype::kBfloat16) {
      values[2 * i] = __uint_as_float(words[i] << 16);
      values[2 * i + 1] = __uint_as_float(words[i] & 0xffff0000);
    } else {
      values[2 * i] = half_to_float(static_cast<unsigned short>(words[i]));
      values[2 * i + 1] = half_to_float(static_cast<unsigned short>(words[i] >> 16));
    }
  }
}

}  // namespace layerscope::cuda
