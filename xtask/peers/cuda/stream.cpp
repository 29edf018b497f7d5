// Streams and events. Each queue is a thread that dawdles, so that a missing wait shows. With
// CUDA_DEVICE_MAX_CONNECTIONS=1 a device's streams share one queue, so that a false dependency does.
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <random>
#include <set>
#include <thread>
#include <vector>

#include "model.h"

namespace {

using Clock = std::chrono::steady_clock;
using Lock = std::unique_lock<std::mutex>;

constexpr size_t QUEUE_DEPTH = 1024;
thread_local bool is_worker;

struct Queue : std::enable_shared_from_this<Queue> {
    std::mutex mutex;
    std::condition_variable changed;
    std::deque<std::function<void()>> tasks;
    uint64_t submitted = 0, ended = 0;
    bool has_worker = false;

    void push(std::function<void()> task) {
        Lock lock(mutex);
        changed.wait(lock, [&] { return tasks.size() < QUEUE_DEPTH; });
        tasks.push_back(std::move(task));
        submitted++;
        if (!has_worker) std::thread([self = shared_from_this()] { self->work(); }).detach();
        has_worker = true;
    }

    void work() {
        is_worker = true;
        static std::atomic<unsigned> seed;
        std::mt19937 random(seed++);
        Lock lock(mutex);
        while (!tasks.empty()) {
            auto task = std::move(tasks.front());
            tasks.pop_front();
            lock.unlock();
            if (random() % 4 == 0) usleep(random() % 400);
            task();
            lock.lock();
            ended++;
            changed.notify_all();
        }
        has_worker = false;
    }
};

// A point in a queue's work.
struct Mark {
    std::shared_ptr<Queue> queue;
    uint64_t position = 0;

    static Mark end_of(const std::shared_ptr<Queue>& queue) {
        Lock lock(queue->mutex);
        return {queue, queue->submitted};
    }

    bool is_reached() const {
        if (!queue) return true;
        Lock lock(queue->mutex);
        return queue->ended >= position;
    }

    void wait() const {
        if (!queue) return;
        Lock lock(queue->mutex);
        queue->changed.wait(lock, [&] { return queue->ended >= position; });
    }
};

}  // namespace

// A graph runs its nodes in the order of their capture.
struct CUgraph_st {
    CUstream origin;
    std::vector<CUstream> streams;
    std::vector<std::function<void()>> nodes;
};

struct CUgraphExec_st {
    std::vector<std::function<void()>> nodes;
};

// A point in a capture, as the nodes that come before it.
struct Captured {
    CUgraph graph = nullptr;
    std::set<size_t> nodes;
};

struct CUstream_st {
    int device;
    // Whether it and the legacy default stream wait for each other.
    bool is_blocking;
    std::shared_ptr<Queue> queue;
    bool is_destroyed = false;
    Captured captured = {};
};

struct CUevent_st {
    int device;
    bool has_timing;
    Mark mark;
    std::shared_ptr<Clock::time_point> time;
    Captured captured = {};
};

namespace {

// Never destroyed: workers outlive `main`.
struct Registry {
    std::mutex mutex;
    std::set<CUstream> streams;
    std::set<CUevent> events;
    std::set<CUgraph> captures;
    CUstream legacy[model::DEVICES];

    Registry() {
        for (int device = 0; device < model::DEVICES; device++) {
            legacy[device] = new CUstream_st{device, true, std::make_shared<Queue>()};
            streams.insert(legacy[device]);
        }
    }
}& registry = *new Registry;

CUresult resolve(CUstream* stream) {
    NEED_DEVICE(device);
    if (*stream == nullptr || *stream == CU_STREAM_LEGACY) *stream = registry.legacy[device];
    Lock lock(registry.mutex);
    return registry.streams.count(*stream) && !(*stream)->is_destroyed ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

template <class Filter>
std::vector<Mark> unfinished(int device, Filter filter) {
    Lock lock(registry.mutex);
    std::vector<Mark> marks;
    for (CUstream stream : registry.streams) {
        if (stream->device != device || !filter(stream)) continue;
        if (Mark mark = Mark::end_of(stream->queue); !mark.is_reached()) marks.push_back(mark);
    }
    return marks;
}

CUresult read(CUevent event, CUevent_st* copy) {
    NEED_DEVICE(device);
    Lock lock(registry.mutex);
    if (!registry.events.count(event)) return CUDA_ERROR_INVALID_HANDLE;
    *copy = *event;
    return CUDA_SUCCESS;
}

// In the default mode, a capture is spoilt by any thread that waits for the device or asks about it.
void forbid_during_capture(const char* call) {
    Lock lock(registry.mutex);
    if (!registry.captures.empty()) model::misuse(std::string(call) + " during a capture");
}

template <class T, class Signed>
CUresult wait_value(CUstream stream, CUdeviceptr address, T value, unsigned flags) {
    if (!model::reach(address, sizeof(T)) || address % sizeof(T)) return CUDA_ERROR_INVALID_VALUE;
    if (flags > CU_STREAM_WAIT_VALUE_EQ) model::misuse("only waits for >= and == are modelled");
    int device;
    TRY(model::stream_device(stream, &device));
    if (value == model::FATAL_VALUE && device == model::FAULTY_DEVICE && model::injects("gpu")) {
        return model::submit(stream, [=] { model::break_device(device); });
    }
    return model::submit(stream, [=] {
        for (; model::device_status(device) == CUDA_SUCCESS; usleep(50)) {
            T* word = reinterpret_cast<T*>(model::reach_or_die((void*)address, sizeof(T), "a wait"));
            const Signed ahead = __atomic_load_n(word, __ATOMIC_ACQUIRE) - value;
            if (flags == CU_STREAM_WAIT_VALUE_EQ ? ahead == 0 : ahead >= 0) return;
        }
    });
}

template <class T>
CUresult write_value(CUstream stream, CUdeviceptr address, T value) {
    if (!model::reach(address, sizeof(T)) || address % sizeof(T)) return CUDA_ERROR_INVALID_VALUE;
    return model::submit(stream, [=] {
        T* word = reinterpret_cast<T*>(model::reach_or_die((void*)address, sizeof(T), "a write"));
        __atomic_store_n(word, value, __ATOMIC_RELEASE);
    });
}

}  // namespace

bool model::inside_stream() { return is_worker; }

bool model::is_capturing(CUstream stream) {
    if (resolve(&stream) != CUDA_SUCCESS) return false;
    Lock lock(registry.mutex);
    return stream->captured.graph;
}

CUresult model::stream_device(CUstream stream, int* device) {
    TRY(resolve(&stream));
    *device = stream->device;
    return CUDA_SUCCESS;
}

CUresult model::submit(CUstream stream, std::function<void()> task) {
    TRY(resolve(&stream));
    if (Lock lock(registry.mutex); const CUgraph graph = stream->captured.graph) {
        stream->captured.nodes.insert(graph->nodes.size());
        graph->nodes.push_back(std::move(task));
        return CUDA_SUCCESS;
    }
    const CUstream legacy = registry.legacy[stream->device];
    const auto before = unfinished(stream->device, [&](CUstream other) {
        return stream->is_blocking && other->is_blocking && (stream == legacy) != (other == legacy);
    });
    stream->queue->push([before, device = stream->device, task = std::move(task)] {
        for (const Mark& mark : before) mark.wait();
        if (device_status(device) == CUDA_SUCCESS) task();
    });
    return CUDA_SUCCESS;
}

void model::synchronize_device(int device) {
    forbid_during_capture("a wait for the device");
    for (const Mark& mark : unfinished(device, [](CUstream) { return true; })) mark.wait();
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
    NEED_DEVICE(device);
    const char* connections = std::getenv("CUDA_DEVICE_MAX_CONNECTIONS");
    const bool is_shared = connections && std::atoi(connections) == 1;
    *stream = new CUstream_st{device, !(flags & CU_STREAM_NON_BLOCKING),
                              is_shared ? registry.legacy[device]->queue : std::make_shared<Queue>()};
    Lock lock(registry.mutex);
    registry.streams.insert(*stream);
    return CUDA_SUCCESS;
}

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int) { return cuStreamCreate(stream, flags); }

CUresult cuStreamDestroy(CUstream stream) {
    TRY(resolve(&stream));
    if (stream == registry.legacy[stream->device]) return CUDA_ERROR_INVALID_HANDLE;
    Lock lock(registry.mutex);
    stream->is_destroyed = true;
    if (Mark::end_of(stream->queue).is_reached()) registry.streams.erase(stream);
    return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
    TRY(resolve(&stream));
    TRY(cuDevicePrimaryCtxRetain(context, stream->device));
    return cuDevicePrimaryCtxRelease(stream->device);
}

// Streams are never deleted, so an address is unique.
CUresult cuStreamGetId(CUstream stream, unsigned long long* id) {
    TRY(resolve(&stream));
    if (model::is_capturing(stream)) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    *id = (uintptr_t)stream;
    return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
    TRY(resolve(&stream));
    if (stream == registry.legacy[stream->device]) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    Lock lock(registry.mutex);
    if (stream->captured.graph) return CUDA_ERROR_ILLEGAL_STATE;
    stream->captured = {new CUgraph_st{stream, {stream}, {}}, {}};
    registry.captures.insert(stream->captured.graph);
    return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
    TRY(resolve(&stream));
    Lock lock(registry.mutex);
    *graph = stream->captured.graph;
    if (!*graph || (*graph)->origin != stream) return CUDA_ERROR_ILLEGAL_STATE;
    const bool is_joined = stream->captured.nodes.size() == (*graph)->nodes.size();
    for (CUstream each : (*graph)->streams) each->captured = {};
    registry.captures.erase(*graph);
    return is_joined ? CUDA_SUCCESS : CUDA_ERROR_STREAM_CAPTURE_UNJOINED;
}

CUresult cuGraphInstantiate(CUgraphExec* executable, CUgraph graph, unsigned long long) {
    *executable = new CUgraphExec_st{graph->nodes};
    return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    for (const auto& node : executable->nodes) TRY(model::submit(stream, node));
    return CUDA_SUCCESS;
}

// The graph itself stays, so that no later one has its address.
CUresult cuGraphDestroy(CUgraph graph) { return graph->nodes.clear(), CUDA_SUCCESS; }
CUresult cuGraphExecDestroy(CUgraphExec executable) { return delete executable, CUDA_SUCCESS; }

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
    TRY(resolve(&stream));
    *status = model::is_capturing(stream) ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
    return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream stream) {
    TRY(resolve(&stream));
    return Mark::end_of(stream->queue).is_reached() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuStreamSynchronize(CUstream stream) {
    forbid_during_capture("cuStreamSynchronize");
    TRY(resolve(&stream));
    Mark::end_of(stream->queue).wait();
    return model::device_status(stream->device);
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* data) {
    return model::submit(stream, [=] { function(data); });
}

CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr address, cuuint32_t value, unsigned flags) {
    return wait_value<uint32_t, int32_t>(stream, address, value, flags);
}

CUresult cuStreamWaitValue64(CUstream stream, CUdeviceptr address, cuuint64_t value, unsigned flags) {
    return wait_value<uint64_t, int64_t>(stream, address, value, flags);
}

CUresult cuStreamWriteValue32(CUstream stream, CUdeviceptr address, cuuint32_t value, unsigned) {
    return write_value(stream, address, value);
}

CUresult cuStreamWriteValue64(CUstream stream, CUdeviceptr address, cuuint64_t value, unsigned) {
    return write_value(stream, address, value);
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
    NEED_DEVICE(device);
    *event = new CUevent_st{device, !(flags & CU_EVENT_DISABLE_TIMING), {}, {}};
    Lock lock(registry.mutex);
    registry.events.insert(*event);
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
    NEED_DEVICE(device);
    Lock lock(registry.mutex);
    if (!registry.events.erase(event)) return CUDA_ERROR_INVALID_HANDLE;
    delete event;
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    CUevent_st state;
    TRY(read(event, &state));
    TRY(resolve(&stream));
    if (state.device != stream->device) return CUDA_ERROR_INVALID_HANDLE;
    if (Lock lock(registry.mutex); (state.captured = stream->captured).graph) return *event = state, CUDA_SUCCESS;
    state.time = std::make_shared<Clock::time_point>();
    TRY(model::submit(stream, [time = state.time] { *time = Clock::now(); }));
    state.mark = Mark::end_of(stream->queue);
    Lock lock(registry.mutex);
    *event = state;
    return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
    forbid_during_capture("cuEventQuery");
    CUevent_st state;
    TRY(read(event, &state));
    return state.mark.is_reached() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent event) {
    forbid_during_capture("cuEventSynchronize");
    CUevent_st state;
    TRY(read(event, &state));
    state.mark.wait();
    return model::device_status(state.device);
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
    CUevent_st state;
    TRY(read(event, &state));
    TRY(resolve(&stream));
    if (Lock lock(registry.mutex); state.captured.graph || stream->captured.graph) {
        const CUgraph graph = state.captured.graph;
        if (!graph) return CUDA_ERROR_STREAM_CAPTURE_ISOLATION;
        if (!registry.captures.count(graph)) return CUDA_ERROR_CAPTURED_EVENT;
        if (!stream->captured.graph) graph->streams.push_back(stream), stream->captured.graph = graph;
        if (stream->captured.graph != graph) return CUDA_ERROR_STREAM_CAPTURE_MERGE;
        stream->captured.nodes.merge(state.captured.nodes);
        return CUDA_SUCCESS;
    }
    return model::submit(stream, [mark = state.mark] { mark.wait(); });
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
    CUevent_st first, second;
    TRY(read(start, &first));
    TRY(read(end, &second));
    if (!first.has_timing || !second.has_timing || !first.time || !second.time) return CUDA_ERROR_INVALID_HANDLE;
    if (!first.mark.is_reached() || !second.mark.is_reached()) return CUDA_ERROR_NOT_READY;
    *milliseconds = std::chrono::duration<float, std::milli>(*second.time - *first.time).count();
    return CUDA_SUCCESS;
}

// The driver keeps the name from before CUDA 12.8 too.
#undef cuEventElapsedTime
extern "C" CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
    return cuEventElapsedTime_v2(milliseconds, start, end);
}
