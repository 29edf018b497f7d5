// PyTorch's streams, events and memory of a "cuda" device, on the model's driver.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <mutex>
#include <unordered_set>
#include <vector>

#include "../model.h"

namespace on_model {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

// Stream 0 is the legacy default one. Then come the pools of low and of high priority.
constexpr int POOL = 32;

inline void check(CUresult status) { TORCH_CHECK(status == CUDA_SUCCESS, "CUDA error ", int(status)); }

// Whether this process has begun one.
inline std::atomic<bool> captures = false;

struct Card {
    std::once_flag started;
    CUcontext context;
    CUstream streams[1 + 2 * POOL];
    // Frees the memory that several streams have used.
    CUstream janitor;
    std::atomic<unsigned> taken[2];
    std::mutex mutex;
    // What each stream frees when it next allocates.
    std::vector<CUdeviceptr> cached[1 + 2 * POOL];
};

inline Card& card(DeviceIndex index) {
    static Card cards[model::DEVICES];
    TORCH_CHECK(index >= 0 && index < model::DEVICES, "invalid device ordinal ", int(index));
    Card& it = cards[index];
    std::call_once(it.started, [&] {
        check(cuInit(0));
        check(cuDevicePrimaryCtxRetain(&it.context, index));
        check(cuCtxPushCurrent(it.context));
        for (int id = 1; id <= 2 * POOL; id++) check(cuStreamCreate(&it.streams[id], CU_STREAM_NON_BLOCKING));
        check(cuStreamCreate(&it.janitor, CU_STREAM_NON_BLOCKING));
        check(cuCtxPopCurrent(nullptr));
    });
    return it;
}

// Outside its life a thread has no context, so nobody can rely on PyTorch's having set one.
struct Context {
    explicit Context(DeviceIndex index) { check(cuCtxPushCurrent(card(index).context)); }
    ~Context() { cuCtxPopCurrent(nullptr); }
};

inline CUstream handle(Stream stream) { return card(stream.device_index()).streams[stream.id()]; }

// Calls the driver with the stream's handle, in its context.
inline void on(Stream stream, c10::function_ref<CUresult(CUstream)> call) {
    const Context context(stream.device_index());
    check(call(handle(stream)));
}

// Memory belongs to the stream that was current when it was allocated, as with PyTorch's caching
// allocator. That stream overwrites it first. Once it is dropped, the stream's next allocation frees it
// in that stream's order, whatever others have queued, unless they were recorded.
struct Block {
    CUdeviceptr address;
    Stream home;
    std::mutex mutex = {};
    std::unordered_set<Stream> users = {};

    static void free(void* context) {
        const std::unique_ptr<Block> block(static_cast<Block*>(context));
        const Context current(block->home.device_index());
        if (captures) return;  // A graph keeps its memory.
        Card& owner = card(block->home.device_index());
        if (block->users.insert(block->home); block->users.size() == 1) {
            const std::lock_guard lock(owner.mutex);
            return owner.cached[block->home.id()].push_back(block->address);
        }
        for (const Stream user : block->users) {
            CUevent event;
            check(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
            check(cuEventRecord(event, handle(user)));
            check(cuStreamWaitEvent(owner.janitor, event, 0));
            check(cuEventDestroy(event));
        }
        check(cuMemFreeAsync(block->address, owner.janitor));
    }

    static void free_cached(Stream home) {
        if (captures) return;
        Card& owner = card(home.device_index());
        const std::lock_guard lock(owner.mutex);
        for (const CUdeviceptr address : std::exchange(owner.cached[home.id()], {}))
            on(home, [&](CUstream raw) { return cuMemFreeAsync(address, raw); });
    }
};

struct Guard final : c10::impl::DeviceGuardImplInterface {
    static inline thread_local DeviceIndex current_device = 0;
    static inline thread_local c10::StreamId current_streams[model::DEVICES] = {};

    static Device resolve(Device it) { return it.has_index() ? it : Device(c10::kCUDA, current_device); }

    c10::DeviceType type() const override { return c10::kCUDA; }
    DeviceIndex deviceCount() const noexcept override { return model::DEVICES; }
    Device getDevice() const override { return resolve(c10::kCUDA); }
    // Like cudaSetDevice, it makes a context.
    void setDevice(Device it) const override { card(current_device = resolve(it).index()); }
    void uncheckedSetDevice(Device it) const noexcept override { current_device = resolve(it).index(); }

    Device exchangeDevice(Device it) const override {
        return Device(c10::kCUDA, std::exchange(current_device, resolve(it).index()));
    }

    Stream getStream(Device it) const override {
        return Stream(Stream::UNSAFE, resolve(it), current_streams[resolve(it).index()]);
    }

    Stream exchangeStream(Stream it) const override {
        return Stream(Stream::UNSAFE, it.device(), std::exchange(current_streams[it.device_index()], it.id()));
    }

    Stream getStreamFromGlobalPool(Device it, bool is_urgent) const override {
        const unsigned turn = card(resolve(it).index()).taken[is_urgent]++;
        return Stream(Stream::UNSAFE, resolve(it), 1 + is_urgent * POOL + turn % POOL);
    }

    Stream getDefaultStream(Device it) const override { return Stream(Stream::DEFAULT, resolve(it)); }
    Stream getNewStream(Device it, int priority) const override { return getStreamFromGlobalPool(it, priority < 0); }
    void* getStreamNativeHandle(Stream it) const override { return handle(it); }
    void synchronizeStream(const Stream& it) const override { on(it, cuStreamSynchronize); }

    bool queryStream(const Stream& it) const override {
        const Context context(it.device_index());
        return cuStreamQuery(handle(it)) == CUDA_SUCCESS;
    }

    void synchronizeDevice(DeviceIndex index) const override {
        const Context context(resolve({c10::kCUDA, index}).index());
        check(cuCtxSynchronize());
    }

    void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
        // PyTorch goes to the stream's device, and then back.
        setDevice(getDevice());
        on(stream, [&](CUstream raw) {
            if (!*event) check(cuEventCreate(reinterpret_cast<CUevent*>(event), CU_EVENT_DISABLE_TIMING));
            return cuEventRecord(CUevent(*event), raw);
        });
    }

    void block(void* event, const Stream& stream) const override {
        if (event) on(stream, [&](CUstream raw) { return cuStreamWaitEvent(raw, CUevent(event), 0); });
    }

    void destroyEvent(void* event, DeviceIndex index) const noexcept override {
        const Context context(index);
        cuEventDestroy(CUevent(event));
    }

    void recordDataPtrOnStream(const c10::DataPtr& data, const Stream& stream) const override {
        if (Block* block = data.cast_context<Block>(Block::free)) {
            const std::lock_guard lock(block->mutex);
            block->users.insert(stream);
        }
    }
};

inline Stream current_stream(Device device) { return Guard().getStream(device); }

struct Allocator final : c10::Allocator {
    c10::DataPtr allocate(size_t bytes) override {
        const Stream home = current_stream(c10::kCUDA);
        if (bytes == 0) return {nullptr, home.device()};
        Block::free_cached(home);
        CUdeviceptr address;
        on(home, [&](CUstream) { return cuMemAlloc(&address, bytes); });
        on(home, [&](CUstream raw) { return cuMemsetD8Async(address, 0xff, bytes, raw); });
        return {reinterpret_cast<void*>(address), new Block{address, home}, Block::free, home.device()};
    }

    void copy_data(void* to, const void* from, size_t bytes) const override {
        on(current_stream(c10::kCUDA),
           [&](CUstream raw) { return cuMemcpyAsync(CUdeviceptr(to), CUdeviceptr(from), bytes, raw); });
    }
};

}  // namespace on_model
