// A row and how values are counted into it: all that stays the same from call to call.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>

#include "../cpu/accumulate.h"
#include "../cuda/launcher.h"
#include "exchange.h"

namespace layerscope {

namespace py = pybind11;

// The CPU kernel in use.
inline const cpu::InstructionSet* instructions = &cpu::instruction_sets().front();

// One stream of a device, with all that a launch on it needs.
struct Queue {
  std::shared_ptr<const cuda::Launcher> launcher;
  int32_t device_type, device_index;  // as DLPack names them
  cuda::Scratch* scratch;
  void* stream;
};

class Target {
 public:
  // Without a queue, the row and the tensors are in host memory.
  Target(uintptr_t row, int bins, double lo, double hi, uintptr_t enabled,
         std::optional<Queue> queue)
      : row_(reinterpret_cast<Row*>(row)),
        request_{lo, hi, bins, nullptr, reinterpret_cast<const int32_t*>(enabled)},
        suits_float32_(Range<float>(lo, hi, bins).usable()),
        queue_(std::move(queue)) {
    if (!row_) throw py::value_error("the row's address is null");
    if (!Range<double>(lo, hi, bins).usable()) throw py::value_error("unusable bins or range");
    if (queue_) binner_ = remembered_binner(request_);
  }

  void point_at(uintptr_t row) { row_ = reinterpret_cast<Row*>(row); }

  template <class Threads>
  cuda::Outcome add(const Layout& layout, uintptr_t loss_scale, Threads count_threads,
                    const std::vector<Target*>& others = {}) {
    if (layout.dtype != Dtype::kFloat64 && !suits_float32_) {
      throw py::value_error("the range is unusable in float32");
    }
    Request request = request_;
    request.loss_scale = reinterpret_cast<const float*>(loss_scale);
    if (!queue_) {
      add_on_host(layout, request, count_threads, others);
      return {};
    }
    Row* const row = row_;
    const py::gil_scoped_release released;  // a launch blocks while the device's queue is full
    return queue_->launcher->accumulate(layout, request, binner_, row, queue_->scratch,
                                        queue_->stream);
  }

  // Returns false, having added nothing, unless the object is a usual array on this row's device,
  // this row's stream is the current one, and no graph is being captured on it. On the host,
  // `others` with the same bins get the same values from one reading.
  template <class Threads>
  bool add_described(const dlpack::Exchange& exchange, PyObject* object, uintptr_t loss_scale,
                     Threads count_threads, const std::vector<Target*>& others = {}) {
    for (const Target* other : others) {
      if (queue_ || other->queue_ || request_.enabled || other->request_.bins != request_.bins)
        return false;
    }
    dlpack::Array array;
    if (exchange.describe(object, &array) != 0 || !belongs_here(exchange, array)) {
      PyErr_Clear();
      return false;
    }
    const std::optional<Dtype> dtype = array.usual_dtype();
    if (!dtype || !array.data || !array.strides || array.rank > kMaxDims || !suits_float32_) {
      return false;
    }
    const Layout layout(array.data + array.byte_offset, *dtype, array.rank, array.shape,
                        array.strides);
    return add(layout, loss_scale, count_threads, others).status == 0;
  }

 private:
  // Below this, handing the GIL over and back costs a noticeable share of the call.
  static constexpr int64_t kReleaseGilFrom = 32768;

  // All rows of a monitor have the same range. The GIL guards what is remembered.
  static cuda::Binner remembered_binner(const Request& request) {
    static Request last{};
    static cuda::Binner binner;
    if (request.lo != last.lo || request.hi != last.hi || request.bins != last.bins) {
      binner = cuda::binner_for(request);
      last = request;
    }
    return binner;
  }

  bool belongs_here(const dlpack::Exchange& exchange, const dlpack::Array& array) const {
    if (!queue_) return array.device_type == dlpack::kCpu;
    void* stream = nullptr;
    return array.device_type == queue_->device_type && array.device_index == queue_->device_index &&
           exchange.current_stream(array.device_type, array.device_index, &stream) == 0 &&
           stream == queue_->stream && !queue_->launcher->may_be_capturing(stream);
  }

  template <class Threads>
  void add_on_host(const Layout& layout, const Request& request, Threads count_threads,
                   const std::vector<Target*>& others) {
    const cpu::InstructionSet& set = *instructions;
    if (layout.elements < kReleaseGilFrom && others.empty())
      return cpu::accumulate(layout, request, set, 1, *row_);
    // The live row is written only under the GIL, since other threads may add to it or reset it.
    std::vector<int64_t> words(row_words(request.bins));
    Row& own = *reinterpret_cast<Row*>(words.data());
    {
      const int threads = count_threads();
      const py::gil_scoped_release released;
      cpu::accumulate(layout, request, set, std::max(threads, 1), own);
    }
    merge(own);
    for (Target* other : others) other->merge(own);
  }

  void merge(Row& other) {
    row_->moments.merge(other.moments);
    for (int i = 0; i < kHist + request_.bins; ++i) row_->counts()[i] += other.counts()[i];
  }

  Row* row_;
  const Request request_;
  const bool suits_float32_;
  const std::optional<Queue> queue_;
  cuda::Binner binner_{};
};

}  // namespace layerscope
