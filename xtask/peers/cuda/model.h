// A model of NVIDIA's driver, NVRTC, cuBLAS and NCCL on the CPU, so that the CUDA code can run where
// there is no GPU. Where the documentation allows several behaviours it takes the least forgiving.
// It says nothing about speed, and it is no evidence about real hardware.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

namespace model {

constexpr int DEVICES = 4;

// Ends the process over a misuse that real hardware would punish later, or silently.
[[noreturn]] void misuse(const std::string& what);

// Whether CUDA_MODEL_FAULT has this value. All but the first strike device 1 alone.
//   nccl-id      ncclGetUniqueId fails.
//   nccl-start   A communicator fails while it joins.
//   nccl-connect It fails when it first has to connect.
//   nccl-launch  The launch of a product fails.
//   nccl-run     A product fails on the stream, and hangs there until the abort.
//   nccl-abort   Freeing an aborted communicator never ends.
//   gpu          The device faults when a stream comes to a wait for the value FATAL_VALUE.
bool injects(const char* fault);
constexpr int FAULTY_DEVICE = 1;
constexpr uint32_t FATAL_VALUE = 0xdead;

// After a fault a device does none of its queued work, and every call on it fails.
void break_device(int device);
CUresult device_status(int device);

// The calling thread's device, or an error as the driver would give it.
CUresult current_device(int* device);

#define TRY(call) \
    if (CUresult status = (call); status != CUDA_SUCCESS) return status
#define NEED_DEVICE(name) \
    int name = 0;         \
    TRY(model::current_device(&name))

// Device addresses fault on the host. The model reaches the same bytes through an alias.
bool is_device_address(uintptr_t address);
char* alias(uintptr_t address);
bool is_pinned(uintptr_t address, size_t bytes);
// The bytes at a device or pinned address, or null unless one live allocation holds them all.
char* reach(uintptr_t address, size_t bytes);
// As `reach`, for work that is running, when it is too late for an error code.
char* reach_or_die(const void* address, size_t bytes, const char* who);

// Runs `task` after the stream's earlier work. Blocks while the queue is full.
CUresult submit(CUstream stream, std::function<void()> task);
bool is_capturing(CUstream stream);
CUresult stream_device(CUstream stream, int* device);
void synchronize_device(int device);
bool inside_stream();

}  // namespace model
