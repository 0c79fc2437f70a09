// Walks a layout run by run, without a division for each run.
#pragma once

#include "../layout.h"

namespace layerscope::cpu {

class Cursor {
 public:
  Cursor(const Layout& layout, int64_t start) : layout_(layout) {
    for (int d = 0; d < layout.dims; ++d) {
      index_[d] = start % layout.sizes[d];
      offset_ += index_[d] * layout.strides[d];
      start /= layout.sizes[d];
    }
  }

  // Calls visit(address, length) for the runs along dimension 0 of the next `count` elements.
  template <class Visit>
  LAYERSCOPE_SHARED void advance(int64_t count, Visit&& visit) {
    while (count > 0) {
      const int64_t left = layout_.sizes[0] - index_[0];
      const int64_t length = left < count ? left : count;
      visit(layout_.data + offset_, length);
      count -= length;
      index_[0] += length;
      offset_ += length * layout_.strides[0];
      for (int d = 0; d + 1 < layout_.dims && index_[d] == layout_.sizes[d]; ++d) {
        offset_ += layout_.strides[d + 1] - index_[d] * layout_.strides[d];
        index_[d] = 0;
        ++index_[d + 1];
      }
    }
  }

 private:
  const Layout& layout_;
  int64_t offset_ = 0;
  int64_t index_[kMaxDims];
};

}  // namespace layerscope::cpu
