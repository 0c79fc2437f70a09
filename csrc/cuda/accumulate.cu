// Chooses a kernel and a grid for a tensor, and launches it.
#include <algorithm>

#include "channels.cuh"
#include "kernels.cuh"

namespace layerscope::cuda {
namespace {

// Keeps a block's 32-bit counters from overflowing even on a device with one multiprocessor.
constexpr int64_t kMaxBlockElements = int64_t{1} << 31;

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that it is not reported again by a later call
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

// Since CUDA 12, setting a device makes a context on it. That cannot happen on the way back here:
// torch has just worked on `device`, and leaves it current unless the one before has a context.
class OnDevice {
 public:
  explicit OnDevice(int device) : device_(device) {
    check(cudaGetDevice(&previous_));
    if (previous_ != device_) check(cudaSetDevice(device_));
  }
  ~OnDevice() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }
  OnDevice(const OnDevice&) = delete;

 private:
  const int device_;
  int previous_ = 0;
};

struct Launch {
  int device;
  cudaStream_t stream;

  // The grid is no larger than what the device holds at a time, unless `least` demands it.
  template <class... Arguments>
  void resident(void (*kernel)(Arguments...), size_t shared_bytes, int64_t least, int64_t most,
                const Arguments&... arguments) const {
    int processors = 0, each = 0;
    check(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device));
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, kernel, kThreads, shared_bytes));
    cudaLaunchConfig_t config = {};
    config.gridDim =
        dim3(static_cast<unsigned>(std::max(least, std::min<int64_t>(most, processors * each))));
    config.blockDim = dim3(kThreads);
    config.dynamicSmemBytes = shared_bytes;
    config.stream = stream;
    check(cudaLaunchKernelEx(&config, kernel, arguments...));
  }

  // A block pays once to clear and fold its tables, so each gets at least `block_share` elements.
  template <class... Arguments>
  void operator()(void (*kernel)(Job, Arguments...), int64_t block_share, const Job& job,
                  Arguments... arguments) const {
    const int64_t least = job.layout.elements / kMaxBlockElements + 1;
    if (least > kMaxBlocks)
      throw std::invalid_argument("the CUDA kernel reads under 2^41 elements");
    const int64_t most = std::min<int64_t>(job.layout.elements / block_share, kMaxBlocks);
    resident(kernel, sizeof(Exchange) + Tables::shared_bytes(job.request.bins), least, most, job,
             arguments...);
  }
};

bool rows_are_packets(const Layout& layout) {
  uint64_t bits = reinterpret_cast<uintptr_t>(layout.data) | layout.sizes[0] * layout.strides[0];
  for (int d = 1; d < layout.dims; ++d) bits |= layout.strides[d];
  return layout.dense_rows() && bits % sizeof(Packet) == 0;
}

// Returns false if the layout or the range does not suit the packet kernel.
template <Dtype kDtype>
bool launch_packets(const Launch& launch, Job job) {
  const Layout& layout = job.layout;
  const Range<float> range(job.request.lo, job.request.hi, job.request.bins);
  const Divider divider(range);
  const uintptr_t to_boundary = -reinterpret_cast<uintptr_t>(layout.data) % sizeof(Packet);
  const bool flat = layout.flat() && to_boundary % size_of(kDtype) == 0;
  if (layout.elements < kTile || !divider.usable() || !(flat || rows_are_packets(layout))) {
    return false;
  }
  job.head = static_cast<int64_t>(to_boundary) / size_of(kDtype);
  job.tiles = (layout.elements - job.head) / kTile;
  launch(flat ? packet_kernel<kDtype, true> : packet_kernel<kDtype, false>, kTile, job, range,
         divider);
  return true;
}

}  // namespace

std::string probe(int device) {
  try {
    const OnDevice on(device);
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, careful_kernel<float>));
    return {};
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

void accumulate(const Layout& layout, const Request& request, Row* row, Scratch* scratch,
                int device, void* stream) {
  if (layout.elements == 0) return;
  const OnDevice on(device);
  const Launch launch{device, static_cast<cudaStream_t>(stream)};
  const Job job{layout, request, row, scratch, Tables::hist_copies(request.bins), 0, 0};
  const Dtype dtype = layout.dtype;
  if (dtype == Dtype::kFloat32 && launch_packets<Dtype::kFloat32>(launch, job)) return;
  if (dtype == Dtype::kBfloat16 && launch_packets<Dtype::kBfloat16>(launch, job)) return;
  if (dtype == Dtype::kFloat16 && launch_packets<Dtype::kFloat16>(launch, job)) return;
  launch(dtype == Dtype::kFloat64 ? careful_kernel<double> : careful_kernel<float>, 8 * kThreads,
         job);
}

void accumulate_channels(const ChannelRequest& request, int device, void* stream) {
  const Layout& layout = request.first;
  if (layout.elements == 0 || request.channels == 0) return;
  const OnDevice on(device);
  const int block_channels = request.channels_are_innermost() ? kWarp : kThreads / kWarp;
  const int64_t slice = 128 * kThreads / block_channels;  // 128 values a thread between atomics
  const ChannelJob job{request, block_channels, (request.channels - 1) / block_channels + 1,
                       (layout.elements - 1) / slice + 1, slice};
  auto kernel = channel_kernel<Dtype::kFloat64>;
  if (reinterpret_cast<uintptr_t>(layout.data) % size_of(layout.dtype) == 0) {
    if (layout.dtype == Dtype::kFloat32) kernel = channel_kernel<Dtype::kFloat32>;
    if (layout.dtype == Dtype::kBfloat16) kernel = channel_kernel<Dtype::kBfloat16>;
    if (layout.dtype == Dtype::kFloat16) kernel = channel_kernel<Dtype::kFloat16>;
  }
  Launch{device, static_cast<cudaStream_t>(stream)}.resident(kernel, kThreads * sizeof(ChannelSums),
                                                             1, job.groups * job.slices, job);
}

void ignore_captures_on_this_thread() {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  check(cudaThreadExchangeStreamCaptureMode(&mode));
}

}  // namespace layerscope::cuda
