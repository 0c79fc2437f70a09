// A tensor's memory, reduced to as few and as long runs as its strides allow.
#pragma once

#include "dtype.h"

namespace layerscope {

constexpr int kMaxDims = 64;  // torch's own limit

// Order is irrelevant to a summary, so dimensions are sorted by stride and joined where they
// touch: any dense permutation becomes one run. Broadcast dimensions are read once and weighted.
struct Layout {
  const char* data;
  Dtype dtype;
  int dims;          // at least 1; dimension 0 is the innermost
  int64_t elements;  // to be read
  int64_t repeats;   // how often each of them stands in the tensor
  int64_t sizes[kMaxDims];
  int64_t strides[kMaxDims];  // in bytes

  // `steps` are the strides in elements, as torch gives them.
  Layout(const void* pointer, Dtype type, int rank, const int64_t* shape, const int64_t* steps)
      : data(static_cast<const char*>(pointer)), dtype(type), dims(0), elements(1), repeats(1) {
    for (int d = 0; d < rank; ++d) {
      if (shape[d] == 1) continue;
      if (steps[d] == 0 && shape[d] != 0) {
        repeats *= shape[d];
      } else {
        insert(shape[d], steps[d] * size_of(dtype));
      }
    }
    if (dims == 0) insert(1, size_of(dtype));
    join();
  }

  bool dense_rows() const { return strides[0] == size_of(dtype); }
  bool flat() const { return dims == 1 && dense_rows(); }

  LAYERSCOPE_SHARED const char* address(int64_t index) const {
    const char* at = data;
#ifdef __CUDACC__
#pragma unroll 1  // copies of a 64-bit division would spill registers
#endif
    for (int d = 0; d + 1 < dims; ++d) {
      const int64_t outer = index / sizes[d];
      at += (index - outer * sizes[d]) * strides[d];
      index = outer;
    }
    return at + index * strides[dims - 1];
  }

 private:
  void insert(int64_t size, int64_t stride) {
    int at = dims++;
    for (; at > 0 && strides[at - 1] > stride; --at) {
      sizes[at] = sizes[at - 1];
      strides[at] = strides[at - 1];
    }
    sizes[at] = size;
    strides[at] = stride;
    elements *= size;
  }

  void join() {
    int last = 0;
    for (int d = 1; d < dims; ++d) {
      if (strides[d] == strides[last] * sizes[last]) {
        sizes[last] *= sizes[d];
      } else {
        sizes[++last] = sizes[d];
        strides[last] = strides[d];
      }
    }
    dims = last + 1;
  }
};

// What a kernel is asked to count.
struct Request {
  double lo, hi;
  int bins;
  // In the tensor's memory space, or null. They are read by the kernel itself, because the replay
  // of a CUDA graph runs no host code.
  const float* loss_scale;  // each value is multiplied by its reciprocal
  const int32_t* enabled;   // zero makes the call do nothing

  LAYERSCOPE_SHARED float factor() const { return loss_scale ? 1 / *loss_scale : 1.0f; }
  LAYERSCOPE_SHARED bool switched_off() const { return enabled && !*enabled; }
};

}  // namespace layerscope
