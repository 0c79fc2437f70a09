// Runs a kernel with no Python in the process, so that sanitizers and emulators can watch it.
//
// Reads cases from standard input until it ends, and writes one row for each. The argument names a
// CPU instruction set; a build against the CUDA emulator takes none.
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <string>
#include <vector>

#include "cpu/accumulate.h"
#include "cuda/accumulate.h"

using namespace layerscope;

struct Header {
  int64_t dtype, rank, bins, calls, misalignment, bytes;
  double lo, hi, factor;
};

static bool read(void* target, size_t bytes) { return fread(target, 1, bytes, stdin) == bytes; }

int main(int, [[maybe_unused]] char** arguments) {
#ifdef EMULATE_CUDA
  const auto scratch = std::make_unique<cuda::Scratch>();  // reused, as a stream's is
#endif
  for (Header header; read(&header, sizeof header);) {
    int64_t sizes[kMaxDims], strides[kMaxDims];
    // The data ends where its allocation does, so that reading one element too many is caught.
    void* memory = nullptr;
    if (posix_memalign(&memory, 64, header.misalignment + header.bytes)) return 1;
    char* data = static_cast<char*>(memory) + header.misalignment;
    if (!read(sizes, 8 * header.rank) || !read(strides, 8 * header.rank) ||
        !read(data, header.bytes))
      return 1;

    const Layout layout(data, static_cast<Dtype>(header.dtype), header.rank, sizes, strides);
    const float factor = static_cast<float>(header.factor);
    const int32_t enabled = header.factor != 0;
    const Request request{header.lo, header.hi, static_cast<int>(header.bins), &factor, &enabled};
    std::vector<int64_t> words(row_words(request.bins));
    Row* row = reinterpret_cast<Row*>(words.data());
    for (int call = 0; call < header.calls; ++call) {
#ifdef EMULATE_CUDA
      cuda::accumulate(layout, request, row, scratch.get(), 0, nullptr);
#else
      for (const cpu::InstructionSet& set : cpu::instruction_sets()) {
        if (set.name == std::string(arguments[1])) cpu::accumulate(layout, request, set, 2, *row);
      }
#endif
    }
    fwrite(words.data(), sizeof(int64_t), words.size(), stdout);
    free(memory);
  }
}
