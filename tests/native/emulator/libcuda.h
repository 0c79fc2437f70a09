// The part of the CUDA driver's interface that layerscope uses, over one emulated device.
#pragma once

extern "C" {

// What a test may set or read. All fields are ints, so that Python can mirror them.
struct Controls {
  int processors = 3, capability = 90, driver_version = 13000;
  int launch_error = 0;    // what launches return in place of running
  int spoils_rows = 0;     // whether a summarizing kernel counts one NaN too many
  int skips_launches = 0;  // whether launches do nothing at all
  int is_capturing = 0;    // launches are then kept for emulator_replay, and loading fails
  int launches = 0, loads = 0, last_blocks = 0, last_kernel = -1;
};
extern Controls emulator_controls;

void emulator_replay();
void emulator_forget_graph();

int cuDevicePrimaryCtxRetain(void** context, int device);
int cuCtxGetCurrent(void** context);
int cuCtxPushCurrent(void* context);
int cuCtxPopCurrent(void** context);
int cuStreamIsCapturing(void* stream, int* status);
int cuLaunchKernel(void* function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                   unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                   void* stream, void** parameters, void** extra);

// A kernel's handle, without loading any code.
void* emulator_function(int kernel);
}
