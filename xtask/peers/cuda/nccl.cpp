// NCCL. Ranks on one host pass each other files, in a folder that the unique id names.
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <thread>
#include <vector>

#include "thread.h"
#include "model.h"

namespace {

enum Result { SUCCESS, CUDA_ERROR, SYSTEM_ERROR, INTERNAL_ERROR, INVALID_ARGUMENT, INVALID_USAGE, REMOTE_ERROR, IN_PROGRESS };
enum Type { I8, U8, I32, U32, I64, U64, F16, F32, F64, BF16, TYPES };
enum Op { SUM, PRODUCT, MAX, MIN, AVERAGE, OPS };
constexpr size_t SIZES[TYPES] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};

struct Id {
    char folder[128];
};

struct Config {
    size_t size;
    unsigned magic, version;
    int is_blocking;
};

// Never deleted, so that a use after its end can be named.
struct Communicator {
    std::string folder;
    int rank, size, device;
    bool is_blocking;
    std::atomic<Result> state{IN_PROGRESS};
    std::atomic<bool> has_ended{false};
    int launches = 0;
    // Puts the last launch on its stream, unless the communicator is blocking.
    std::thread launcher{};
    // By channel and peer: collectives are channel 0, and messages channel 1.
    std::vector<uint64_t> sent = std::vector<uint64_t>(2 * size), received = sent;

    std::string path(int channel, int from, int to, uint64_t number) const {
        return folder + "/" + std::to_string(channel) + "-" + std::to_string(from) + "-" + std::to_string(to) + "-" + std::to_string(number);
    }

    void post(int channel, int to, const char* bytes, size_t length) {
        const std::string name = path(channel, rank, to, sent[channel * size + to]++);
        std::ofstream(name + ".part").write(bytes, length);
        std::rename((name + ".part").c_str(), name.c_str());
    }

    // Waits until the communicator is aborted, if need be, as NCCL's kernels do.
    void fetch(int channel, int from, char* bytes, size_t length) {
        const std::string name = path(channel, from, rank, received[channel * size + from]++);
        for (; access(name.c_str(), F_OK); usleep(200)) {
            if (has_ended) return;
        }
        if (std::filesystem::file_size(name) != length) model::misuse("ranks gave NCCL different lengths");
        std::ifstream(name).read(bytes, length);
        unlink(name.c_str());
    }

    bool suffers(const char* fault) const { return device == model::FAULTY_DEVICE && model::injects(fault); }

    void join() {
        if (suffers("nccl-start")) return void(state = SYSTEM_ERROR);
        for (int peer = 0; peer < size; peer++) post(0, peer, (char*)&device, sizeof device);
        std::vector<int> users(model::DEVICES);
        bool is_shared = false;
        for (int peer = 0, theirs = 0; peer < size; peer++) {
            fetch(0, peer, (char*)&theirs, sizeof theirs);
            is_shared |= users[theirs]++ > 0;
        }
        state = is_shared ? INVALID_USAGE : SUCCESS;
    }
};

// In a group, everything is posted before anything is fetched.
struct Operation {
    CUstream stream;
    std::function<void()> post, fetch;
};

thread_local int group_depth;
thread_local std::vector<Operation> group;
thread_local Communicator* group_comm;

Result launch(Communicator* comm, const std::vector<Operation>& operations) {
    const bool is_second = ++comm->launches == 2;
    if (is_second && comm->suffers("nccl-launch")) return SYSTEM_ERROR;
    if (is_second && comm->suffers("nccl-run")) {
        model::submit(operations[0].stream, [comm] {
            for (; !comm->has_ended; usleep(200)) comm->state = SYSTEM_ERROR;
        });
    }
    for (const auto phase : {&Operation::post, &Operation::fetch}) {
        for (const Operation& it : operations) {
            if (model::submit(it.stream, it.*phase) != CUDA_SUCCESS) return CUDA_ERROR;
        }
    }
    return SUCCESS;
}

// A communicator that is not blocking returns before its work is on the stream.
Result flush() {
    const auto operations = std::move(group);
    group.clear();
    if (operations.empty()) return SUCCESS;
    Communicator* const comm = group_comm;
    if (comm->is_blocking) return launch(comm, operations);
    CUcontext context;
    if (cuCtxGetCurrent(&context) != CUDA_SUCCESS) return CUDA_ERROR;
    if (comm->launcher.joinable()) comm->launcher.join();
    comm->state = IN_PROGRESS;
    comm->launcher = std::thread([=] {
        cuCtxSetCurrent(context);
        usleep(100);
        Result expected = IN_PROGRESS;
        comm->state.compare_exchange_strong(expected, launch(comm, operations));
    });
    return IN_PROGRESS;
}

Result add(Communicator* comm, Type type, int peer, Operation operation) {
    if (comm->has_ended) model::misuse("a communicator is used after its end");
    if (comm->state != SUCCESS) return INVALID_USAGE;
    int device;
    if (model::stream_device(operation.stream, &device) != CUDA_SUCCESS || device != comm->device) return CUDA_ERROR;
    if (type >= TYPES || peer < 0 || peer >= comm->size) return INVALID_ARGUMENT;
    if (!group.empty() && group_comm != comm) model::misuse("a group of several communicators is not modelled");
    group_comm = comm;
    group.push_back(operation);
    return group_depth ? SUCCESS : flush();
}

char* reach(const void* address, size_t offset, size_t bytes) { return model::reach_or_die((char*)address + offset, bytes, "NCCL"); }

// Minimum and maximum skip NaN, as the GPU's instructions do.
template <class T>
T combine(Op op, T a, T b) {
    if (op == MAX || op == MIN) return a != a || (op == MAX ? a < b : b < a) ? b : a;
    return op == PRODUCT ? a * b : a + b;
}

template <class T>
void fold_as(Op op, char* into, const char* from, size_t count, int divisor) {
    for (size_t at = 0; at < count; at++) ((T*)into)[at] = combine(op, ((T*)into)[at], ((const T*)from)[at]) / divisor;
}

template <int FRACTION>
void fold_narrow(Op op, char* into, const char* from, size_t count, int divisor) {
    const auto get = [](const char* bytes, size_t at) { return model::widen<FRACTION>(((const uint16_t*)bytes)[at]); };
    for (size_t at = 0; at < count; at++) {
        ((uint16_t*)into)[at] = model::narrow<FRACTION>(combine(op, get(into, at), get(from, at)) / divisor);
    }
}

constexpr decltype(&fold_as<float>) FOLDS[TYPES] = {
    fold_as<int8_t>,   fold_as<uint8_t>,        fold_as<int32_t>, fold_as<uint32_t>, fold_as<int64_t>,
    fold_as<uint64_t>, fold_narrow<model::F16>, fold_as<float>,   fold_as<double>,   fold_narrow<model::BF16>};

constexpr int EVERYONE = -1;

// Up to 2.29.3, an average over one rank is cut into blocks whose length is rounded down.
size_t averaged_alone(size_t count, size_t size) {
    if (count == 0) return 0;
    const size_t blocks = std::min<size_t>(32, (count * size + 16383) / 16384), pack = 16 / size;
    return std::min(count, blocks * ((count / blocks + pack - 1) / pack * pack));
}

// Rank `r` is sent the piece at `r * step` elements.
Result reduce(const void* input, void* output, size_t count, size_t step, Type type, Op op, int root, Communicator* comm, CUstream stream) {
    if (op >= OPS) return INVALID_ARGUMENT;
    if (op == AVERAGE && comm->size == 1 && type >= F16 && type < TYPES) count = averaged_alone(count, SIZES[type]);
    const auto post = [=] {
        const size_t bytes = count * SIZES[type];
        for (int peer = 0; peer < comm->size; peer++) {
            if (root == EVERYONE || root == peer) comm->post(0, peer, reach(input, peer * step * SIZES[type], bytes), bytes);
        }
    };
    const auto fetch = [=] {
        if (root != EVERYONE && root != comm->rank) return;
        std::vector<char> theirs(count * SIZES[type]);
        char* const sum = reach(output, 0, theirs.size());
        comm->fetch(0, 0, sum, theirs.size());
        for (int peer = 1; peer < comm->size; peer++) {
            comm->fetch(0, peer, theirs.data(), theirs.size());
            FOLDS[type](op, sum, theirs.data(), count, op == AVERAGE && peer + 1 == comm->size ? comm->size : 1);
        }
    };
    return add(comm, type, root == EVERYONE ? 0 : root, {stream, post, fetch});
}

Result spread(const void* input, void* output, size_t count, Type type, int root, Communicator* comm, CUstream stream) {
    const auto post = [=] {
        const size_t bytes = count * SIZES[type];
        if (root != EVERYONE && root != comm->rank) return;
        for (int peer = 0; peer < comm->size; peer++) comm->post(0, peer, reach(input, 0, bytes), bytes);
    };
    const auto fetch = [=] {
        const size_t bytes = count * SIZES[type];
        if (root != EVERYONE) return comm->fetch(0, root, reach(output, 0, bytes), bytes);
        for (int peer = 0; peer < comm->size; peer++) comm->fetch(0, peer, reach(output, peer * bytes, bytes), bytes);
    };
    return add(comm, type, root == EVERYONE ? 0 : root, {stream, post, fetch});
}

}  // namespace

extern "C" {

Result ncclGetVersion(int* version) { return *version = 22809, SUCCESS; }
const char* ncclGetErrorString(Result result) { return result == INVALID_USAGE ? "invalid usage" : "failed"; }
const char* ncclGetLastError(Communicator*) { return ""; }

Result ncclGetUniqueId(Id* id) {
    if (model::injects("nccl-id")) return SYSTEM_ERROR;
    *id = {};
    std::snprintf(id->folder, sizeof id->folder, "%s/model-nccl-XXXXXX", std::filesystem::temp_directory_path().c_str());
    return mkdtemp(id->folder) ? SUCCESS : SYSTEM_ERROR;
}

Result ncclCommInitRankConfig(Communicator** comm, int size, Id id, int rank, const Config* config) {
    int device;
    if (model::current_device(&device) != CUDA_SUCCESS) return CUDA_ERROR;
    if (rank < 0 || rank >= size || (config && config->magic != 0xcafebeef)) return INVALID_ARGUMENT;
    model::synchronize_device(device);
    *comm = new Communicator{id.folder, rank, size, device, !config || config->is_blocking};
    if (!(*comm)->is_blocking) return std::thread(&Communicator::join, *comm).detach(), IN_PROGRESS;
    (*comm)->join();
    return (*comm)->state;
}

Result ncclCommInitRank(Communicator** comm, int size, Id id, int rank) { return ncclCommInitRankConfig(comm, size, id, rank, nullptr); }

Result ncclCommGetAsyncError(Communicator* comm, Result* state) {
    if (comm->has_ended) model::misuse("a communicator is asked after its end");
    return *state = comm->state, SUCCESS;
}

Result ncclCommAbort(Communicator* comm) {
    if (comm->has_ended.exchange(true)) model::misuse("a communicator is ended twice");
    if (comm->launcher.joinable()) comm->launcher.join();
    model::synchronize_device(comm->device);
    return SUCCESS;
}

Result ncclCommFinalize(Communicator* comm) { return model::synchronize_device(comm->device), SUCCESS; }
Result ncclCommDestroy(Communicator* comm) { return ncclCommFinalize(comm), ncclCommAbort(comm); }
Result ncclGroupStart() { return group_depth++, SUCCESS; }
Result ncclGroupEnd() { return !group_depth ? INVALID_USAGE : --group_depth ? SUCCESS : flush(); }

Result ncclAllReduce(const void* input, void* output, size_t count, Type type, Op op, Communicator* comm, CUstream stream) {
    return reduce(input, output, count, 0, type, op, EVERYONE, comm, stream);
}

Result ncclReduce(const void* input, void* output, size_t count, Type type, Op op, int root, Communicator* comm, CUstream stream) {
    return root < 0 ? INVALID_ARGUMENT : reduce(input, output, count, 0, type, op, root, comm, stream);
}

Result ncclReduceScatter(const void* input, void* output, size_t count, Type type, Op op, Communicator* comm, CUstream stream) {
    return reduce(input, output, count, count, type, op, EVERYONE, comm, stream);
}

Result ncclBroadcast(const void* input, void* output, size_t count, Type type, int root, Communicator* comm, CUstream stream) {
    return root < 0 ? INVALID_ARGUMENT : spread(input, output, count, type, root, comm, stream);
}

Result ncclAllGather(const void* input, void* output, size_t count, Type type, Communicator* comm, CUstream stream) {
    return spread(input, output, count, type, EVERYONE, comm, stream);
}

Result ncclSend(const void* input, size_t count, Type type, int peer, Communicator* comm, CUstream stream) {
    const auto post = [=] { comm->post(1, peer, reach(input, 0, count * SIZES[type]), count * SIZES[type]); };
    return add(comm, type, peer, {stream, post, [] {}});
}

Result ncclRecv(void* output, size_t count, Type type, int peer, Communicator* comm, CUstream stream) {
    const auto fetch = [=] { comm->fetch(1, peer, reach(output, 0, count * SIZES[type]), count * SIZES[type]); };
    return add(comm, type, peer, {stream, [] {}, fetch});
}
}
