// Device and pinned memory. No address is given out twice, and a guard page follows each allocation.
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>

#include "model.h"

namespace {

using Lock = std::lock_guard<std::mutex>;

constexpr size_t PAGE = 4096, ALIGNMENT = 256, SPACE = size_t(1) << 40;
// A sixteenth of an H200's 139.8 GiB, since no card's size is a round number. The context takes some of it.
constexpr size_t CAPACITY = size_t(8947) << 20, RESERVED = size_t(32) << 20;
// Fresh memory and the slack after it. As a float of any width it is NaN.
constexpr char POISON = char(0xff);

struct Allocation {
    size_t bytes;
    int device;
};

// Three ranges of `SPACE`: device addresses, their alias, and pinned memory.
struct Heap {
    std::mutex mutex;
    const uintptr_t base = (uintptr_t)mmap(nullptr, 3 * SPACE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    size_t next = PAGE, used[model::DEVICES] = {}, pinned = 0;
    std::map<uintptr_t, Allocation> live;
}& heap = *new Heap;

size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

char* backing(uintptr_t address) { return model::is_device_address(address) ? model::alias(address) : (char*)address; }

CUresult allocate(uintptr_t* address, size_t bytes, bool is_pinned) {
    NEED_DEVICE(device);
    if (bytes == 0) return CUDA_ERROR_INVALID_VALUE;
    Lock lock(heap.mutex);
    if (bytes > CAPACITY - RESERVED - (is_pinned ? 0 : heap.used[device])) return CUDA_ERROR_OUT_OF_MEMORY;
    const size_t pages = round_up(bytes, PAGE);
    const uintptr_t start = heap.base + (is_pinned ? 2 * SPACE : 0) + heap.next;
    if (heap.next + pages >= SPACE || mprotect(backing(start), pages, PROT_READ | PROT_WRITE)) {
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    // Only the end of a huge one, so that filling a device doesn't fill the host.
    const size_t poisoned = std::min(pages, size_t(64) << 20);
    std::memset(backing(start) + pages - poisoned, POISON, poisoned);
    heap.next += pages + PAGE;
    (is_pinned ? heap.pinned : heap.used[device]) += bytes;
    *address = start + pages - round_up(bytes, ALIGNMENT);
    heap.live[*address] = {bytes, device};
    return CUDA_SUCCESS;
}

CUresult release(uintptr_t address, bool is_pinned) {
    Lock lock(heap.mutex);
    const auto found = heap.live.find(address);
    if (found == heap.live.end() || model::is_device_address(address) == is_pinned) return CUDA_ERROR_INVALID_VALUE;
    const auto [bytes, device] = found->second;
    char* const end = backing(address) + round_up(bytes, ALIGNMENT);
    if (std::any_of(backing(address) + bytes, end, [](char byte) { return byte != POISON; })) {
        model::misuse("something wrote past the end of " + std::to_string(bytes) + " bytes");
    }
    const size_t pages = round_up(bytes, PAGE);
    mmap(end - pages, pages, PROT_NONE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    (is_pinned ? heap.pinned : heap.used[device]) -= bytes;
    heap.live.erase(found);
    return CUDA_SUCCESS;
}

// The driver may wait for the whole device here, and is known to.
CUresult wait_and_release(uintptr_t address, bool is_pinned) {
    TRY(cuCtxSynchronize());
    return release(address, is_pinned);
}

}  // namespace

bool model::is_device_address(uintptr_t address) { return address - heap.base < SPACE; }
char* model::alias(uintptr_t address) { return (char*)(address + SPACE); }
bool model::is_pinned(uintptr_t address, size_t bytes) { return !is_device_address(address) && reach(address, bytes); }

char* model::reach(uintptr_t address, size_t bytes) {
    Lock lock(heap.mutex);
    auto found = heap.live.upper_bound(address);
    if (found-- == heap.live.begin()) return nullptr;
    const size_t offset = address - found->first, size = found->second.bytes;
    return offset <= size && bytes <= size - offset ? backing(address) : nullptr;
}

char* model::reach_or_die(const void* address, size_t bytes, const char* who) {
    char* found = reach((uintptr_t)address, bytes);
    if (!found && bytes) misuse(std::string(who) + " uses " + std::to_string(bytes) + " bytes that no live allocation holds");
    return found;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) { return allocate((uintptr_t*)address, bytes, false); }
CUresult cuMemAllocAsync(CUdeviceptr* address, size_t bytes, CUstream) {
    *address = 0;
    return bytes ? cuMemAlloc(address, bytes) : CUDA_SUCCESS;
}
CUresult cuMemHostAlloc(void** address, size_t bytes, unsigned) { return allocate((uintptr_t*)address, bytes, true); }
CUresult cuMemFree(CUdeviceptr address) { return wait_and_release(address, false); }
CUresult cuMemFreeHost(void* address) { return wait_and_release((uintptr_t)address, true); }

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
    return model::submit(stream, [=] {
        if (address && release(address, false) != CUDA_SUCCESS) model::misuse("memory was freed twice");
    });
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* host, unsigned) {
    NEED_DEVICE(device);
    *address = (CUdeviceptr)host;
    return model::is_pinned(*address, 1) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) {
    *bytes = CAPACITY;
    return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
    NEED_DEVICE(device);
    Lock lock(heap.mutex);
    *free = CAPACITY - RESERVED - heap.used[device];
    return cuDeviceTotalMem(total, device);
}

// For tests. The driver has no such function.
extern "C" size_t model_pinned_bytes() {
    Lock lock(heap.mutex);
    return heap.pinned;
}
