// Built as libcuda.so.1, this is what the real cuda-bindings and the real launcher talk to.
// Loading checks that the code holds the function; a launch then runs the same source on the CPU.
#include "libcuda.h"

#include <elf.h>

#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "intrinsics.h"
// The kernels need the intrinsics.
#include "cuda/kernels.cu"

using namespace layerscope;
using namespace layerscope::cuda;

Controls emulator_controls;

namespace {

enum Status {
  kSuccess = 0,
  kInvalidValue = 1,
  kInvalidImage = 200,
  kInvalidContext = 201,
  kNotFound = 500,
  kCaptureUnsupported = 900,
};

struct Function {
  int index;
  void (*run)(const void* job);
  size_t job_bytes;
};

template <size_t... kIndices>
std::vector<Function> list_functions(std::index_sequence<kIndices...>) {
  return {{kIndices,
           [](const void* job) { run_kernel<kIndices>(*static_cast<const JobOf<kIndices>*>(job)); },
           sizeof(JobOf<kIndices>)}...};
}

std::vector<Function> functions = list_functions(std::make_index_sequence<kKernelCount>());

struct Launch {
  const Function* function;
  unsigned blocks, shared_bytes;
  std::vector<char> job;  // a copy, as the driver takes one

  void run() const {
    emulator::run_grid(blocks, shared_bytes, function->run, job.data());
    if (emulator_controls.spoils_rows && kKernels[function->index].family <= Family::kCareful) {
      reinterpret_cast<const Destination*>(job.data())->row->counts()[kNans] += 1;
    }
  }
};

std::mutex device_mutex;
std::vector<Launch> captured;
int primary_context;
thread_local std::vector<void*> contexts;
thread_local int capture_mode = 0;

bool has_context() { return !contexts.empty() && contexts.back() == &primary_context; }

template <class T, class Value>
int answer(T* target, Value value) {
  *target = value;
  return kSuccess;
}

int get_attribute(int* value, int attribute, int) {
  const Controls& controls = emulator_controls;
  const std::map<int, int> known = {{16, controls.processors},
                                    {75, controls.capability / 10},
                                    {76, controls.capability % 10},
                                    {81, 64 << 10}};  // shared memory, as on a T4
  return known.count(attribute) ? answer(value, known.at(attribute)) : kInvalidValue;
}

int load_module(void** module, const char* image) {
  if (!has_context()) return kInvalidContext;
  if (emulator_controls.is_capturing) return kCaptureUnsupported;
  const auto* header = reinterpret_cast<const Elf64_Ehdr*>(image);
  const bool is_cubin = memcmp(image, ELFMAG, SELFMAG) == 0 && header->e_machine == EM_CUDA;
  if (!is_cubin && !strstr(image, ".entry")) return kInvalidImage;
  ++emulator_controls.loads;
  return answer(module, new std::string(image, is_cubin ? header->e_shoff : strlen(image)));
}

int get_function(void** function, const std::string* module, const char* name) {
  if (module->find(name) == std::string::npos) return kNotFound;
  for (int i = 0; i < kKernelCount; ++i) {
    if (std::string("layerscope_") + kKernels[i].name == name)
      return answer(function, &functions[i]);
  }
  return kNotFound;
}

int exchange_capture_mode(int* mode) {
  std::swap(*mode, capture_mode);
  return kSuccess;
}

}  // namespace

extern "C" {

void* emulator_function(int kernel) { return &functions[kernel]; }

void emulator_replay() {
  const std::lock_guard lock(device_mutex);
  for (const Launch& launch : captured) launch.run();
}

void emulator_forget_graph() { captured.clear(); }

int cuDevicePrimaryCtxRetain(void** context, int) { return answer(context, &primary_context); }
int cuCtxGetCurrent(void** context) {
  return answer(context, contexts.empty() ? nullptr : contexts.back());
}
int cuCtxPushCurrent(void* context) {
  contexts.push_back(context);
  return kSuccess;
}
int cuCtxPopCurrent(void** context) {
  if (contexts.empty()) return kInvalidContext;
  cuCtxGetCurrent(context);
  contexts.pop_back();
  return kSuccess;
}
int cuStreamIsCapturing(void*, int* status) {
  return answer(status, emulator_controls.is_capturing);
}

int cuLaunchKernel(void* handle, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                   unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                   void*, void** parameters, void** extra) {
  Controls& controls = emulator_controls;
  if (controls.skips_launches) return kSuccess;
  if (!has_context()) return kInvalidContext;
  if (controls.launch_error) return controls.launch_error;
  if (grid_x < 1 || grid_y * grid_z * block_y * block_z != 1 ||
      block_x != emulator::kBlockThreads || shared_bytes > 48 << 10 || extra) {
    return kInvalidValue;
  }
  const auto* function = static_cast<const Function*>(handle);
  const char* const job = static_cast<const char*>(parameters[0]);
  const Launch launch{function, grid_x, shared_bytes, {job, job + function->job_bytes}};
  const std::lock_guard lock(device_mutex);
  ++controls.launches;
  controls.last_blocks = static_cast<int>(grid_x);
  controls.last_kernel = function->index;
  if (controls.is_capturing) {
    captured.push_back(launch);
  } else {
    launch.run();
  }
  return kSuccess;
}

int cuGetProcAddress_v2(const char* name, void** function, int, uint64_t, int* status) {
  const auto entry = [](auto* pointer) { return reinterpret_cast<void*>(pointer); };
  static const std::map<std::string_view, void*> known = {
      {"cuGetProcAddress", entry(cuGetProcAddress_v2)},
      {"cuInit", entry(+[](unsigned) { return 0; })},
      {"cuDriverGetVersion",
       entry(+[](int* version) { return answer(version, emulator_controls.driver_version); })},
      {"cuDeviceGet", entry(+[](int* device, int index) { return answer(device, index); })},
      {"cuDeviceGetUuid", entry(+[](char* uuid, int) { return memset(uuid, 7, 16), 0; })},
      {"cuDeviceGetAttribute", entry(get_attribute)},
      {"cuDevicePrimaryCtxRetain", entry(cuDevicePrimaryCtxRetain)},
      {"cuCtxGetCurrent", entry(cuCtxGetCurrent)},
      {"cuCtxPushCurrent", entry(cuCtxPushCurrent)},
      {"cuCtxPopCurrent", entry(cuCtxPopCurrent)},
      {"cuStreamIsCapturing", entry(cuStreamIsCapturing)},
      {"cuThreadExchangeStreamCaptureMode", entry(exchange_capture_mode)},
      {"cuModuleLoadData", entry(load_module)},
      {"cuModuleGetFunction", entry(get_function)},
      {"cuLaunchKernel", entry(cuLaunchKernel)},
  };
  if (status) *status = !known.count(name);
  return answer(function, known.count(name) ? known.at(name) : nullptr);
}
}
