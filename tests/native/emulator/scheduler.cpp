// Each CUDA thread is a fiber that runs from one barrier to the next. Blocks run one after another,
// and both take their turns in an order that changes from launch to launch.
//
// This file is compiled without sanitizers. ThreadSanitizer is told that each fiber is a thread,
// and that nothing orders them but barriers, the launch and the kernel's own atomics. So it sees a
// missing barrier or a weak ticket whatever the order of the turns.
#include "scheduler.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#ifdef WITH_THREAD_SANITIZER
#include <sanitizer/tsan_interface.h>
#define SANITIZER(call) __tsan_##call
#else
#define SANITIZER(call) static_cast<void*>(nullptr)
#endif

namespace emulator {
namespace {

// Blocks that follow each other get different fibers, or the sanitizer would take them as ordered.
constexpr unsigned kCrews = 2;
constexpr unsigned kMaxBlocks = 1024;
constexpr size_t kStackBytes = 128 << 10;

struct Fiber {
  void* resume[5];
  void* identity;
  bool started, finished;
};

Fiber host, fibers[kCrews][kBlockThreads];
Fiber* running;

struct {
  void (*kernel)(const void*);
  const void* job;
  unsigned blocks, block, thread, crew, barriers;
  char* memory;
  bool votes, verdict;
} now;

// The sanitizer knows a synchronization by an address.
char launch_begins, launch_ends, barrier_marks[kCrews][2];

[[noreturn]] void fail(const char* message) {
  fprintf(stderr, "CUDA emulator: %s\n", message);
  abort();
}

void begin_fiber();

// The compiler's own jumps make no system call, and no sanitizer intercepts them.
[[gnu::noinline, noreturn]] void jump_to(Fiber& fiber) {
  SANITIZER(switch_to_fiber(fiber.identity, __tsan_switch_to_fiber_no_sync));
  if (fiber.started) __builtin_longjmp(fiber.resume, 1);
  fiber.started = true;
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_size = kStackBytes;
  context.uc_stack.ss_sp =
      mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  makecontext(&context, begin_fiber, 0);
  setcontext(&context);
  fail("a fiber could not be started");
}

[[gnu::noinline]] void switch_fibers(Fiber& from, Fiber& to) {
  if (__builtin_setjmp(from.resume) == 0) jump_to(to);
}

void begin_fiber() {
  while (true) {
    SANITIZER(acquire(&launch_begins));
    now.kernel(now.job);
    SANITIZER(release(&launch_ends));
    running->finished = true;
    switch_fibers(*running, host);
  }
}

void run_block(bool backwards) {
  for (now.barriers = 0;; ++now.barriers, backwards = !backwards) {
    unsigned finished = 0;
    for (unsigned turn = 0; turn < kBlockThreads; ++turn) {
      now.thread = backwards ? kBlockThreads - 1 - turn : turn;
      running = &fibers[now.crew][now.thread];
      running->finished = false;
      switch_fibers(host, *running);
      finished += running->finished;
    }
    if (finished == kBlockThreads) return;
    if (finished != 0) fail("only some threads of a block reached a barrier");
    now.verdict = now.votes;
    now.votes = false;
  }
}

}  // namespace

void run_grid(unsigned blocks, size_t shared_bytes, void (*kernel)(const void*), const void* job) {
  if (blocks > kMaxBlocks) fail("the grid is too large");
  if (!host.started) {
    for (auto& crew : fibers) {
      for (Fiber& fiber : crew) fiber.identity = SANITIZER(create_fiber(0));
    }
  }
  host.started = true;
  host.identity = SANITIZER(get_current_fiber());
  static char* memory[kMaxBlocks];
  for (unsigned block = 0; block < blocks; ++block) {
    memory[block] = static_cast<char*>(memset(malloc(shared_bytes), 0xab, shared_bytes));
  }

  static unsigned launches = 0;
  ++launches;
  now.kernel = kernel;
  now.job = job;
  now.blocks = blocks;
  SANITIZER(release(&launch_begins));
  for (unsigned turn = 0; turn < blocks; ++turn) {
    now.block = ((launches % 2 ? turn : blocks - 1 - turn) + launches / 2) % blocks;
    now.memory = memory[now.block];
    now.crew = turn % kCrews;
    run_block(launches / 2 % 2);
  }
  SANITIZER(acquire(&launch_ends));
  for (unsigned block = 0; block < blocks; ++block) free(memory[block]);
}

unsigned thread_index() { return now.thread; }
unsigned block_index() { return now.block; }
unsigned grid_size() { return now.blocks; }
char* block_memory() { return now.memory; }

bool barrier(bool vote) {
  // Marks alternate, so that a fiber does not learn of those that have already run ahead.
  [[maybe_unused]] char* const mark = &barrier_marks[now.crew][now.barriers % 2];
  now.votes |= vote;
  SANITIZER(release(mark));
  switch_fibers(*running, host);
  SANITIZER(acquire(mark));
  return now.verdict;
}

}  // namespace emulator
