// Runs a grid of CUDA threads on the CPU.
#pragma once

#include <cstddef>

namespace emulator {

constexpr unsigned kBlockThreads = 512;

// Each block's shared memory starts as garbage and has its exact size.
void run_grid(unsigned blocks, size_t shared_bytes, void (*kernel)(const void*), const void* job);

// For the kernel's threads.
unsigned thread_index();
unsigned block_index();
unsigned grid_size();
char* block_memory();
bool barrier(bool vote);  // whether any thread of the block voted yes

}  // namespace emulator
