// The CUDA back end, as the host sees it. Nothing here needs CUDA's headers.
#pragma once

#include <string>

#include "../binning.h"
#include "../channels.h"
#include "../layout.h"

namespace layerscope::cuda {

constexpr int kMaxBlocks = 1024;

// Device memory that the caller owns, zeroes once and uses with one stream only.
struct Scratch {
  unsigned ticket;  // how many blocks have finished; the last one resets it
  Sums partials[kMaxBlocks];
};

// Why the kernels cannot run on `device`, or nothing if they can.
std::string probe(int device);

// Merges the tensor into `row` by one launch on `stream`. It neither waits nor allocates.
void accumulate(const Layout& layout, const Request& request, Row* row, Scratch* scratch,
                int device, void* stream);

// Adds the tensor to its channels' totals, likewise.
void accumulate_channels(const ChannelRequest& request, int device, void* stream);

// Lets the calling thread use CUDA without spoiling a graph that another thread is capturing.
void ignore_captures_on_this_thread();

}  // namespace layerscope::cuda
