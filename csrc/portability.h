// What lets one header serve the host compiler and nvcc.
#pragma once

#include <cstring>

#ifdef __CUDACC__
#define LAYERSCOPE_SHARED __host__ __device__ __forceinline__
#else
#define LAYERSCOPE_SHARED inline __attribute__((always_inline))
#endif

namespace layerscope {

// Reads a T from memory of any alignment and any declared type.
template <class T>
LAYERSCOPE_SHARED T read_as(const void* source) {
  T value;
  memcpy(&value, source, sizeof(T));
  return value;
}

}  // namespace layerscope
