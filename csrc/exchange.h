// DLPack's C exchange interface, by which an array describes itself with no call into Python.
// These are the parts of its version 1 layout that are read here.
#pragma once

#include <cstdint>
#include <optional>

#include "layout.h"

namespace layerscope::dlpack {

struct Array {
  const char* data;
  int32_t device_type, device_index;
  int32_t rank;
  uint8_t type_code, bits;
  uint16_t lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;

  // Set for the usual floating types in host memory.
  std::optional<Dtype> host_dtype() const {
    constexpr int kCpu = 1, kFloat = 2, kBfloat = 4;
    if (device_type != kCpu || lanes != 1) return {};
    if (type_code == kFloat && bits == 32) return Dtype::kFloat32;
    if (type_code == kFloat && bits == 16) return Dtype::kFloat16;
    if (type_code == kBfloat && bits == 16) return Dtype::kBfloat16;
    return {};
  }
};

struct Exchange {
  uint32_t major_version, minor_version;
  const void* unused[4];
  int (*describe)(void* object, Array* array);  // may be null; fails with a Python error set
};

}  // namespace layerscope::dlpack
