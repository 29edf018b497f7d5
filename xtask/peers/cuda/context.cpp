// Devices, and each thread's stack of contexts.
//   CUDA_VISIBLE_DEVICES  Only its length counts: "0" makes a machine with one card.
//   CUDA_MODEL_CONTEXTS   The ordinals that may get a context, as in "1" or "none". Any other is a misuse.
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <iterator>

#include "model.h"

struct CUctx_st {
    std::atomic<int> users;
    std::atomic<bool> reaches_peer, is_broken;
};

namespace {

CUctx_st contexts[model::DEVICES];
std::atomic<pid_t> initialised_by;
// Not a vector, whose destructor might run before those of the caller's thread-locals.
thread_local CUcontext stack[64];
thread_local size_t depth;

CUresult ready() {
    if (model::inside_stream()) return CUDA_ERROR_NOT_PERMITTED;
    return initialised_by == getpid() ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

int visible_devices() {
    const char* list = std::getenv("CUDA_VISIBLE_DEVICES");
    if (!list) return model::DEVICES;
    return *list ? std::min<int>(1 + std::count(list, list + std::strlen(list), ','), model::DEVICES) : 0;
}

CUresult known(CUdevice device) {
    TRY(ready());
    return device >= 0 && device < visible_devices() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

template <class T, class V>
CUresult answer(CUresult status, T* to, V value) {
    if (status == CUDA_SUCCESS) *to = value;
    return status;
}

CUcontext top() { return depth ? stack[depth - 1] : nullptr; }

}  // namespace

void model::misuse(const std::string& what) {
    std::fprintf(stderr, "CUDA model: %s\n", what.c_str());
    std::abort();
}

bool model::injects(const char* fault) {
    const char* chosen = std::getenv("CUDA_MODEL_FAULT");
    return chosen && !std::strcmp(chosen, fault);
}

void model::break_device(int device) { contexts[device].is_broken = true; }
CUresult model::device_status(int device) { return contexts[device].is_broken ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_SUCCESS; }

CUresult model::current_device(int* device) {
    TRY(ready());
    if (!top()) return CUDA_ERROR_INVALID_CONTEXT;
    TRY(device_status(top() - contexts));
    return answer(top()->users ? CUDA_SUCCESS : CUDA_ERROR_CONTEXT_IS_DESTROYED, device, top() - contexts);
}

CUresult cuInit(unsigned) {
    pid_t nobody = 0;
    initialised_by.compare_exchange_strong(nobody, getpid());
    return ready();
}

CUresult cuDriverGetVersion(int* version) { return answer(CUDA_SUCCESS, version, 13000); }
CUresult cuDeviceGetCount(int* count) { return answer(ready(), count, visible_devices()); }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return answer(known(ordinal), device, ordinal); }

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
    std::snprintf(name, length, "Model of a GPU");
    return known(device);
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
    std::memset(uuid->bytes, 1 + device, sizeof uuid->bytes);
    return known(device);
}

// Devices are joined in pairs.
CUresult cuDeviceCanAccessPeer(int* can, CUdevice device, CUdevice peer) { return answer(known(device), can, peer == (device ^ 1)); }

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned) {
    NEED_DEVICE(device);
    if (peer - contexts != (device ^ 1)) return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
    return contexts[device].reaches_peer.exchange(true) ? CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED : CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
    const auto is = [&](int number) { return answer(known(device), value, number); };
    switch (attribute) {
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return is(9);
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return is(0);
        // Few, so that small tensors already take several turns of a grid-stride loop.
        case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return is(2);
        case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return is(1024);
        case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return is(2048);
        case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return is(32);
        case CU_DEVICE_ATTRIBUTE_MAX_PITCH: return is(INT32_MAX);
        case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
        case CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY:
        case CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS:
        case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED: return is(1);
        default: model::misuse("attribute " + std::to_string(attribute) + " is not modelled");
    }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
    TRY(known(device));
    const char* allowed = std::getenv("CUDA_MODEL_CONTEXTS");
    if (allowed && !std::strchr(allowed, '0' + device)) model::misuse("device " + std::to_string(device) + " got a context");
    contexts[device].users++;
    return answer(CUDA_SUCCESS, context, &contexts[device]);
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* is_active) {
    TRY(answer(known(device), flags, 0));
    return answer(CUDA_SUCCESS, is_active, contexts[device].users > 0);
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    TRY(known(device));
    if (contexts[device].users-- == 0) model::misuse("a context was released too often");
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) { return answer(ready(), context, top()); }
CUresult cuCtxGetDevice(CUdevice* device) { return model::current_device(device); }

CUresult cuCtxPushCurrent(CUcontext context) {
    TRY(ready());
    if (depth == std::size(stack)) model::misuse("contexts are pushed and never popped");
    stack[depth++] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
    TRY(ready());
    if (!depth) return CUDA_ERROR_INVALID_CONTEXT;
    if (context) *context = top();
    depth--;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    TRY(ready());
    if (depth) depth--;
    return context ? cuCtxPushCurrent(context) : CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() {
    NEED_DEVICE(device);
    model::synchronize_device(device);
    return model::device_status(device);
}

CUresult cuGetErrorName(CUresult error, const char** name) {
#define NAMED(code) \
    case code: return answer(CUDA_SUCCESS, name, #code)
    switch (error) {
        NAMED(CUDA_SUCCESS);
        NAMED(CUDA_ERROR_CONTEXT_IS_DESTROYED);
        NAMED(CUDA_ERROR_ILLEGAL_ADDRESS);
        NAMED(CUDA_ERROR_INVALID_CONTEXT);
        NAMED(CUDA_ERROR_INVALID_DEVICE);
        NAMED(CUDA_ERROR_INVALID_HANDLE);
        NAMED(CUDA_ERROR_INVALID_IMAGE);
        NAMED(CUDA_ERROR_INVALID_VALUE);
        NAMED(CUDA_ERROR_NOT_FOUND);
        NAMED(CUDA_ERROR_NOT_INITIALIZED);
        NAMED(CUDA_ERROR_NOT_PERMITTED);
        NAMED(CUDA_ERROR_NOT_READY);
        NAMED(CUDA_ERROR_OUT_OF_MEMORY);
        default: return answer(CUDA_SUCCESS, name, "CUDA_ERROR_UNKNOWN");
    }
}

CUresult cuGetErrorString(CUresult error, const char** text) {
    return error == CUDA_ERROR_OUT_OF_MEMORY ? answer(CUDA_SUCCESS, text, "out of memory")
                                             : cuGetErrorName(error, text);
}
