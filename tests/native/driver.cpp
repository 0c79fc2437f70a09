// Runs a kernel with no Python in the process, so that sanitizers and emulators can watch it.
//
// Reads cases from standard input until it ends, and writes one row for each. The argument names a
// CPU instruction set; a build against the CUDA emulator takes none.
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "cpu/accumulate.h"
#include "cuda/accumulate.h"

using namespace layerscope;

struct Header {
  int64_t dtype, rank, bins, calls, misalignment, bytes, by_channel;
  double lo, hi, factor;
};

static bool read(void* target, size_t bytes) { return fread(target, 1, bytes, stdin) == bytes; }

#ifdef EMULATE_CUDA
static cuda::Scratch scratch;  // reused, as a stream's is

static void choose(const char*) {}
static void run(const ChannelRequest& request) { cuda::accumulate_channels(request, 0, nullptr); }
static void run(const Layout& layout, const Request& request, Row* row) {
  cuda::accumulate(layout, request, row, &scratch, 0, nullptr);
}
#else
static cpu::InstructionSet chosen;

static void choose(const char* name) {
  for (const cpu::InstructionSet& set : cpu::instruction_sets()) {
    if (set.name == std::string(name)) chosen = set;
  }
}
static void run(const ChannelRequest& request) { cpu::accumulate_channels(request, chosen, 2); }
static void run(const Layout& layout, const Request& request, Row* row) {
  cpu::accumulate(layout, request, chosen, 2, *row);
}
#endif

int main(int, char** arguments) {
  choose(arguments[1]);
  for (Header header; read(&header, sizeof header);) {
    int64_t sizes[kMaxDims], strides[kMaxDims];
    // The data ends where its allocation does, so that reading one element too many is caught.
    void* memory = nullptr;
    if (posix_memalign(&memory, 64, header.misalignment + header.bytes)) return 1;
    char* data = static_cast<char*>(memory) + header.misalignment;
    if (!read(sizes, 8 * header.rank) || !read(strides, 8 * header.rank) ||
        !read(data, header.bytes))
      return 1;

    const Dtype dtype = static_cast<Dtype>(header.dtype);
    const float factor = static_cast<float>(header.factor);
    const int32_t enabled = header.factor != 0;
    const int skipped = header.by_channel;  // dimension 0 then holds the channels
    const Layout layout(data, dtype, header.rank - skipped, sizes + skipped, strides + skipped);
    std::vector<int64_t> words(skipped ? sizes[0] * sizeof(ChannelTotals) / 8
                                       : row_words(header.bins));
    for (int call = 0; call < header.calls; ++call) {
      if (skipped) {
        run({layout, sizes[0], strides[0] * size_of(dtype),
             reinterpret_cast<ChannelTotals*>(words.data()), &enabled});
      } else {
        run(layout, {header.lo, header.hi, static_cast<int>(header.bins), &factor, &enabled},
            reinterpret_cast<Row*>(words.data()));
      }
    }
    if (!words.empty()) fwrite(words.data(), sizeof(int64_t), words.size(), stdout);
    free(memory);
  }
}
