// The Python extension. It takes addresses, sizes and strides, and knows nothing of torch.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstddef>

#include "cpu/accumulate.h"
#include "cuda/accumulate.h"
#include "exchange.h"

namespace py = pybind11;

namespace layerscope {
namespace {

// Below this, handing the GIL over and back costs a noticeable share of the call.
constexpr int64_t kReleaseGilFrom = 32768;

const cpu::InstructionSet* instructions = &cpu::instruction_sets().front();

void select_instruction_set(const std::string& name) {
  std::string available;
  for (const cpu::InstructionSet& set : cpu::instruction_sets()) {
    if (name == set.name) {
      instructions = &set;
      return;
    }
    available += (available.empty() ? "" : ", ") + std::string(set.name);
  }
  throw py::value_error("no CPU kernel '" + name + "' on this processor; choose from " + available);
}

int64_t integer(PyObject* object) {
  const int64_t value = PyLong_AsLongLong(object);
  if (value == -1 && PyErr_Occurred()) throw py::error_already_set();
  return value;
}

Layout layout_of(uintptr_t data, int dtype, const py::tuple& shape, const py::tuple& strides) {
  const Py_ssize_t rank = PyTuple_GET_SIZE(shape.ptr());
  if (rank > kMaxDims || rank != PyTuple_GET_SIZE(strides.ptr())) {
    throw py::value_error("expected as many strides as sizes, and at most 64 of them");
  }
  if (dtype < 0 || dtype >= kDtypeCount) throw py::value_error("unknown dtype code");
  int64_t sizes[kMaxDims], steps[kMaxDims];
  for (Py_ssize_t d = 0; d < rank; ++d) {
    sizes[d] = integer(PyTuple_GET_ITEM(shape.ptr(), d));
    steps[d] = integer(PyTuple_GET_ITEM(strides.ptr(), d));
  }
  return {reinterpret_cast<void*>(data), static_cast<Dtype>(dtype), static_cast<int>(rank), sizes,
          steps};
}

// A row and how values are counted into it: all that stays the same from call to call.
class Target {
 public:
  Target(uintptr_t row, int bins, double lo, double hi, uintptr_t factor, uintptr_t enabled)
      : row_(reinterpret_cast<Row*>(row)),
        request_{lo, hi, bins, reinterpret_cast<const float*>(factor),
                 reinterpret_cast<const int32_t*>(enabled)},
        suits_float32_(Range<float>(lo, hi, bins).usable()) {
    if (!row_) throw py::value_error("the row's address is null");
    if (!Range<double>(lo, hi, bins).usable()) throw py::value_error("unusable bins or range");
  }

  void point_at(uintptr_t row) { row_ = reinterpret_cast<Row*>(row); }

  void add_cpu(uintptr_t data, int dtype, const py::tuple& shape, const py::tuple& strides,
               int threads) {
    add(checked(layout_of(data, dtype, shape, strides)), [=] { return threads; });
  }

  // Returns false, having added nothing, unless the object is a usual array in host memory.
  template <class Threads>
  bool add_described(const dlpack::Exchange& exchange, PyObject* object, Threads threads) {
    dlpack::Array array;
    if (exchange.describe(object, &array) != 0) {
      PyErr_Clear();
      return false;
    }
    const std::optional<Dtype> dtype = array.host_dtype();
    if (!dtype || !array.data || !array.strides || array.rank > kMaxDims || !suits_float32_) {
      return false;
    }
    add({array.data + array.byte_offset, *dtype, array.rank, array.shape, array.strides}, threads);
    return true;
  }

#ifdef LAYERSCOPE_CUDA_ARCHITECTURES
  void add_cuda(uintptr_t data, int dtype, const py::tuple& shape, const py::tuple& strides,
                uintptr_t scratch, int device, uintptr_t stream) {
    cuda::accumulate(checked(layout_of(data, dtype, shape, strides)), request_, row_,
                     reinterpret_cast<cuda::Scratch*>(scratch), device,
                     reinterpret_cast<void*>(stream));
  }
#endif

 private:
  template <class Threads>
  void add(const Layout& layout, Threads count_threads) {
    const cpu::InstructionSet& set = *instructions;
    if (layout.elements < kReleaseGilFrom) return cpu::accumulate(layout, request_, set, 1, *row_);
    // The live row is written only under the GIL, since other threads may add to it or reset it.
    std::vector<int64_t> words(row_words(request_.bins));
    Row& own = *reinterpret_cast<Row*>(words.data());
    {
      const int threads = count_threads();
      const py::gil_scoped_release released;
      cpu::accumulate(layout, request_, set, std::max(threads, 1), own);
    }
    row_->moments.merge(own.moments);
    for (int i = 0; i < kHist + request_.bins; ++i) row_->counts()[i] += own.counts()[i];
  }

  const Layout& checked(const Layout& layout) const {
    if (layout.dtype != Dtype::kFloat64 && !suits_float32_) {
      throw py::value_error("the range is unusable in float32");
    }
    return layout;
  }

  Row* row_;
  const Request request_;
  const bool suits_float32_;
};

// Target::add_described as a function of the array alone, or None if its type cannot describe it.
py::object quick_adder(const py::object& owner, const py::capsule& capsule,
                       const py::function& count_threads) {
  const auto* exchange = capsule.get_pointer<const dlpack::Exchange>();
  if (exchange->major_version != 1 || !exchange->describe) return py::none();
  return py::cpp_function(
      [owner, target = owner.cast<Target*>(), exchange, count_threads](py::handle array) {
        return target->add_described(*exchange, array.ptr(),
                                     [&] { return count_threads().cast<int>(); });
      });
}

// `shape` and `strides` are those of one channel. A negative device is the CPU.
void add_channels(uintptr_t data, int dtype, const py::tuple& shape, const py::tuple& strides,
                  int64_t channels, int64_t stride, uintptr_t totals, uintptr_t enabled,
                  int threads, int device, [[maybe_unused]] uintptr_t stream) {
  if (channels == 0) return;
  const Layout first = layout_of(data, dtype, shape, strides);
  const ChannelRequest request{first, channels, stride * size_of(first.dtype),
                               reinterpret_cast<ChannelTotals*>(totals),
                               reinterpret_cast<const int32_t*>(enabled)};
  if (device < 0) return cpu::accumulate_channels(request, *instructions, std::max(threads, 1));
#ifdef LAYERSCOPE_CUDA_ARCHITECTURES
  cuda::accumulate_channels(request, device, reinterpret_cast<void*>(stream));
#endif
}

py::dict channel_offsets() {
  using namespace py::literals;
  constexpr size_t kWord = sizeof(int64_t);
  return py::dict("count"_a = offsetof(ChannelTotals, count) / kWord,
                  "finite"_a = offsetof(ChannelTotals, finite) / kWord,
                  "nonzero"_a = offsetof(ChannelTotals, nonzero) / kWord,
                  "last_active"_a = offsetof(ChannelTotals, last_active) / kWord,
                  "squares"_a = offsetof(ChannelTotals, squares) / kWord);
}

// Each field's first word in a row.
py::dict row_offsets() {
  using namespace py::literals;
  constexpr size_t kWord = sizeof(int64_t);
  return py::dict(
      "finite"_a = offsetof(Moments, finite) / kWord, "mean"_a = offsetof(Moments, mean) / kWord,
      "deviation"_a = offsetof(Moments, deviation) / kWord,
      "min"_a = offsetof(Moments, min) / kWord, "max"_a = offsetof(Moments, max) / kWord,
      "nans"_a = kMomentWords + kNans, "pos_infs"_a = kMomentWords + kPosInfs,
      "neg_infs"_a = kMomentWords + kNegInfs, "zeros"_a = kMomentWords + kZeros,
      "below"_a = kMomentWords + kBelow, "above"_a = kMomentWords + kAbove,
      "magnitudes"_a = kMomentWords + kMagnitudes, "hist"_a = kMomentWords + kHist);
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  py::list dtypes, sets;
  for (const DtypeInfo& dtype : kDtypes) dtypes.append(dtype.name);
  for (const cpu::InstructionSet& set : cpu::instruction_sets()) sets.append(set.name);
  module.attr("DTYPES") = dtypes;
  module.attr("INSTRUCTION_SETS") = sets;
  module.attr("ROW_OFFSETS") = row_offsets();
  module.attr("CHANNEL_OFFSETS") = channel_offsets();
  module.def("add_channels", add_channels);
  module.attr("MAX_BINS") = kMaxBins;
  module.attr("SCRATCH_BYTES") = sizeof(cuda::Scratch);
#ifdef _OPENMP
  module.attr("OPENMP") = true;
#else
  module.attr("OPENMP") = false;
#endif
  module.def("row_words", row_words);
  module.def("instruction_set", [] { return instructions->name; });
  module.def("select_instruction_set", select_instruction_set);
  module.def("range_is_usable", [](int bins, double lo, double hi, bool float64) {
    return float64 ? Range<double>(lo, hi, bins).usable() : Range<float>(lo, hi, bins).usable();
  });

  // It keeps the GIL: no thread adds to a row in between, and none makes this one wait to resume.
  module.def("move_rows", [](uintptr_t target, uintptr_t source, size_t bytes) {
    memcpy(reinterpret_cast<void*>(target), reinterpret_cast<void*>(source), bytes);
    memset(reinterpret_cast<void*>(source), 0, bytes);
  });

  py::class_<Target> target(module, "Target");
  target.def(py::init<uintptr_t, int, double, double, uintptr_t, uintptr_t>());
  target.def("point_at", &Target::point_at);
  target.def("add_cpu", &Target::add_cpu);
  target.def("quick_adder", quick_adder);
#ifdef LAYERSCOPE_CUDA_ARCHITECTURES
  module.attr("CUDA_ARCHITECTURES") = std::vector<int>{LAYERSCOPE_CUDA_ARCHITECTURES};
  target.def("add_cuda", &Target::add_cuda);
  module.def("probe_cuda", cuda::probe);
  module.def("ignore_captures_on_this_thread", cuda::ignore_captures_on_this_thread);
#else
  module.attr("CUDA_ARCHITECTURES") = py::list();
#endif
}

}  // namespace layerscope
