// NCCL 2.26. Ranks on one host pass each other files, in a folder that the unique id names.
// It reads NCCL_HOSTID, NCCL_COMM_BLOCKING and NCCL_SOCKET_IFNAME.
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "thread.h"
#include "model.h"

namespace {

enum Result { SUCCESS, CUDA_ERROR, SYSTEM_ERROR, INTERNAL_ERROR, INVALID_ARGUMENT, INVALID_USAGE, REMOTE_ERROR, IN_PROGRESS };
enum Type { I8, U8, I32, U32, I64, U64, F16, F32, F64, BF16, TYPES };
enum Op : int { SUM, PRODUCT, MAX, MIN, AVERAGE, OPS };
constexpr size_t SIZES[TYPES] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};

struct Id {
    char folder[128];
};

struct Config {
    size_t size;
    unsigned magic, version;
    int is_blocking;
};

std::string variable(const char* name) { return std::getenv(name) ? std::getenv(name) : ""; }

// NCCL and CUDA are torn down at exit. A forked child has no thread that is freeing anything.
struct Teardown {
    std::atomic<int> freeing{0};
    std::atomic<pid_t> pid{0};

    ~Teardown() {
        if (freeing && pid == getpid()) model::misuse("the process exits while a communicator is being freed");
    }
} teardown;

// Never deleted, so that a use after its end can be named.
struct Communicator {
    std::string folder;
    int rank, size, device;
    bool is_blocking;
    std::atomic<Result> state{SUCCESS};
    std::atomic<bool> is_aborted{false}, is_freed{false}, is_in_graph{false};
    // The threads that are in a group with it.
    std::atomic<int> users{0};
    // Each graph's nodes share it.
    std::shared_ptr<char> token = std::make_shared<char>();
    // If it is not blocking: what carries out the last group, and the thread that holds that group's state.
    std::thread job{};
    std::thread::id job_owner{};
    std::set<std::string> connections{};
    std::map<int, double> factors{};
    // By channel and peer: collectives are channel 0, and messages channel 1.
    std::vector<uint64_t> sent = std::vector<uint64_t>(2 * size), received = sent;

    std::string path(int channel, int from, int to, uint64_t number) const {
        return folder + "/" + std::to_string(channel) + "-" + std::to_string(from) + "-" + std::to_string(to) + "-" + std::to_string(number);
    }

    // False if the communicator is aborted first.
    bool await(const std::string& name) const {
        for (; !is_aborted; usleep(200)) {
            if (!access(name.c_str(), F_OK)) return true;
        }
        return false;
    }

    // An aborted kernel still passes on whatever it has.
    void post(int channel, int to, const char* bytes, size_t length) {
        const std::string name = path(channel, rank, to, sent[channel * size + to]++);
        std::ofstream(name + ".part").write(is_aborted ? std::string(length, 0x55).data() : bytes, length);
        std::rename((name + ".part").c_str(), name.c_str());
    }

    // Ranks that give different lengths get wrong data, and no error.
    void fetch(int channel, int from, char* bytes, size_t length) {
        const std::string name = path(channel, from, rank, received[channel * size + from]++);
        std::memset(bytes, 0x55, length);
        if (!await(name)) return;
        std::ifstream(name).read(bytes, length);
        unlink(name.c_str());
    }

    bool suffers(const char* fault) const { return device == model::FAULTY_DEVICE && model::injects(fault); }

    Result join() {
        if (suffers("nccl-start")) return SYSTEM_ERROR;
        model::synchronize_device(device);
        const size_t card = std::hash<std::string>()(variable("NCCL_HOSTID")) + device;
        for (int peer = 0; peer < size; peer++) post(0, peer, (char*)&card, sizeof card);
        std::set<size_t> cards;
        for (size_t peer = 0, theirs = 0; int(peer) < size; peer++) {
            fetch(0, peer, (char*)&theirs, sizeof theirs);
            cards.insert(theirs);
        }
        return is_aborted ? INTERNAL_ERROR : int(cards.size()) < size ? INVALID_USAGE : SUCCESS;
    }

    Result free() {
        if (users) model::misuse("a communicator is freed under a call");
        if (job.joinable()) job.join();
        while (token.use_count() > 1 || (is_aborted && suffers("nccl-abort"))) usleep(1000);
        model::synchronize_device(device);
        teardown.pid = getpid();
        teardown.freeing++;
        usleep(is_in_graph ? 300'000 : 0);
        teardown.freeing--;
        if (is_freed.exchange(true)) model::misuse("a communicator is ended twice");
        return SUCCESS;
    }
};

// In a group, everything is posted before anything is fetched.
struct Operation {
    CUstream stream;
    std::function<void()> post, fetch;
    // The algorithm. Its first use waits on the host for all ranks, or for a message's `peer`.
    std::string algorithm;
    int peer = -1;
    bool is_product = false;
};

struct Group {
    int depth;
    Communicator* comm;
    std::vector<Operation> operations;
    bool joins, frees;
};

thread_local Group group;

Result connect(Communicator* comm, const std::vector<Operation>& operations) {
    std::vector<std::string> awaited;
    for (const Operation& it : operations) {
        if (!comm->connections.insert(it.algorithm).second) continue;
        if (comm->suffers("nccl-connect")) return SYSTEM_ERROR;
        const std::string name = comm->folder + "/" + it.algorithm + "-at-";
        std::ofstream(name + std::to_string(comm->rank));
        for (int peer = 0; peer < comm->size; peer++) {
            if (it.peer < 0 || it.peer == peer) awaited.push_back(name + std::to_string(peer));
        }
    }
    const auto comes = [&](const std::string& name) { return comm->await(name); };
    return std::all_of(awaited.begin(), awaited.end(), comes) ? SUCCESS : INTERNAL_ERROR;
}

Result launch(Communicator* comm, const std::vector<Operation>& operations) {
    if (const Result connected = connect(comm, operations)) return connected;
    if (operations[0].is_product && comm->suffers("nccl-launch")) return SYSTEM_ERROR;
    if (operations[0].is_product && comm->suffers("nccl-run")) {
        model::submit(operations[0].stream, [comm] {
            for (; !comm->is_aborted; usleep(200)) comm->state = SYSTEM_ERROR;
        });
    }
    for (const auto phase : {&Operation::post, &Operation::fetch}) {
        for (const Operation& it : operations) {
            const auto token = model::is_capturing(it.stream) ? comm->token : nullptr;
            if (token) comm->is_in_graph = true;
            if (model::submit(it.stream, [token, task = it.*phase] { task(); }) != CUDA_SUCCESS) return CUDA_ERROR;
        }
    }
    return SUCCESS;
}

// A communicator that is not blocking returns before its work is done.
Result end_group() {
    if (group.depth) return SUCCESS;
    const Group ended = std::exchange(group, {});
    Communicator* const comm = ended.comm;
    if (!comm) return SUCCESS;
    if (ended.frees) return comm->free();
    const auto work = [=] { return ended.joins ? comm->join() : ended.operations.empty() ? SUCCESS : launch(comm, ended.operations); };
    Result result = IN_PROGRESS;
    if (CUcontext context; comm->is_blocking) {
        result = work();
    } else if (cuCtxGetCurrent(&context) == CUDA_SUCCESS) {
        comm->state = IN_PROGRESS;
        comm->job_owner = std::this_thread::get_id();
        comm->job = std::thread([=] {
            cuCtxSetCurrent(context);
            usleep(100);
            const Result outcome = work();
            Result expected = IN_PROGRESS;
            comm->state.compare_exchange_strong(expected, outcome);
        });
    }
    comm->users--;
    return result;
}

void enter(Communicator* comm) {
    if (comm->is_freed) model::misuse("a communicator is used after its end");
    if (group.comm && group.comm != comm) model::misuse("a group of several communicators is not modelled");
    if (!std::exchange(group.comm, comm) && comm->users++) model::misuse("two threads use a communicator at once");
}

Result add(Communicator* comm, Type type, int peer, Operation operation) {
    if (comm->state != SUCCESS) return INVALID_USAGE;
    int device;
    if (model::stream_device(operation.stream, &device) != CUDA_SUCCESS || device != comm->device) return CUDA_ERROR;
    if (type >= TYPES || peer < 0 || peer >= comm->size) return INVALID_ARGUMENT;
    enter(comm);
    group.operations.push_back(operation);
    return end_group();
}

// Every job here has one host.
void listen() {
    static const std::string interface = variable("NCCL_SOCKET_IFNAME");
    if (interface != "lo") model::misuse("NCCL listens on the network");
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

template <class T>
void scale_as(char* bytes, size_t count, double factor) {
    for (size_t at = 0; at < count; at++) ((T*)bytes)[at] *= T(factor);
}

template <int FRACTION>
void scale_narrow(char* bytes, size_t count, double factor) {
    for (uint16_t* it = (uint16_t*)bytes; count--; it++) *it = model::narrow<FRACTION>(model::widen<FRACTION>(*it) * factor);
}

// From F16 on.
constexpr decltype(&scale_as<float>) SCALES[] = {scale_narrow<model::F16>, scale_as<float>, scale_as<double>, scale_narrow<model::BF16>};

constexpr int EVERYONE = -1;

// Up to 2.29.3, an average over one rank is cut into blocks whose length is rounded down.
size_t averaged_alone(size_t count, size_t size) {
    if (count == 0) return 0;
    const size_t blocks = std::min<size_t>(32, (count * size + 16383) / 16384), pack = 16 / size;
    return std::min(count, blocks * ((count / blocks + pack - 1) / pack * pack));
}

// Rank `r` is sent the piece at `r * step` elements.
Result reduce(const void* input, void* output, size_t count, size_t step, Type type, Op op, int root, Communicator* comm, CUstream stream) {
    if (op >= OPS && !comm->factors.count(op)) return INVALID_ARGUMENT;
    const bool scales = op >= OPS;
    const double factor = scales ? comm->factors[std::exchange(op, SUM)] : 1;
    if (op == AVERAGE && comm->size == 1 && type >= F16 && type < TYPES) count = averaged_alone(count, SIZES[type]);
    const auto post = [=] {
        const size_t bytes = count * SIZES[type];
        for (int peer = 0; peer < comm->size; peer++) {
            if (root != EVERYONE && root != peer) continue;
            std::string piece(reach(input, peer * step * SIZES[type], bytes), bytes);
            if (scales) SCALES[type - F16](piece.data(), count, factor);
            comm->post(0, peer, piece.data(), bytes);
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
    const char* algorithm = root != EVERYONE ? "chain" : step || count > 1024 ? "ring" : "tree";
    return add(comm, type, root == EVERYONE ? 0 : root, {stream, post, fetch, algorithm, -1, op == PRODUCT});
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
    return add(comm, type, root == EVERYONE ? 0 : root, {stream, post, fetch, "ring"});
}

}  // namespace

extern "C" {

Result ncclGetVersion(int* version) { return *version = 22602, SUCCESS; }
const char* ncclGetErrorString(Result result) { return result == INVALID_USAGE ? "invalid usage" : "failed"; }
const char* ncclGetLastError(Communicator*) { return ""; }

Result ncclGetUniqueId(Id* id) {
    listen();
    if (model::injects("nccl-id")) return SYSTEM_ERROR;
    *id = {};
    std::snprintf(id->folder, sizeof id->folder, "%s/model-nccl-XXXXXX", std::filesystem::temp_directory_path().c_str());
    return mkdtemp(id->folder) ? SUCCESS : SYSTEM_ERROR;
}

Result ncclCommInitRankConfig(Communicator** comm, int size, Id id, int rank, const Config* config) {
    int device;
    if (model::current_device(&device) != CUDA_SUCCESS) return CUDA_ERROR;
    if (rank < 0 || rank >= size || (config && config->magic != 0xcafebeef)) return INVALID_ARGUMENT;
    listen();
    const std::string asked = variable("NCCL_COMM_BLOCKING");
    *comm = new Communicator{id.folder, rank, size, device, asked.empty() ? !config || config->is_blocking : asked != "0"};
    enter(*comm);
    group.joins = true;
    return end_group();
}

Result ncclCommGetAsyncError(Communicator* comm, Result* state) {
    if (comm->is_freed) model::misuse("a communicator is asked after its end");
    *state = comm->state;
    if (*state == SUCCESS && comm->job.joinable()) {
        if (comm->job_owner != std::this_thread::get_id()) model::misuse("a group is completed by another thread");
        comm->job.join();
    }
    return SUCCESS;
}

// Within a group, the freeing is left to the group's end.
Result ncclCommAbort(Communicator* comm) {
    comm->is_aborted = true;
    group.comm = comm;
    group.frees = true;
    return end_group();
}

Result ncclCommDestroy(Communicator* comm) { return comm->free(); }
Result ncclGroupStart() { return group.depth++, SUCCESS; }
Result ncclGroupEnd() { return group.depth ? (group.depth--, end_group()) : INVALID_USAGE; }

Result ncclRedOpCreatePreMulSum(Op* op, const void* factor, Type type, int is_on_host, Communicator* comm) {
    if (type < F16 || !is_on_host) model::misuse("only a float on the host is modelled as a factor");
    const uint16_t bits = *(const uint16_t*)factor;
    *op = Op(OPS + comm->factors.size());
    comm->factors[*op] = type == F16    ? model::widen<model::F16>(bits)
                         : type == BF16 ? model::widen<model::BF16>(bits)
                         : type == F32  ? *(const float*)factor
                                        : *(const double*)factor;
    return SUCCESS;
}

Result ncclRedOpDestroy(Op op, Communicator* comm) { return comm->factors.erase(op) ? SUCCESS : INVALID_ARGUMENT; }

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
    return add(comm, type, peer, {stream, post, [] {}, std::to_string(comm->rank) + "-to-" + std::to_string(peer), peer});
}

Result ncclRecv(void* output, size_t count, Type type, int peer, Communicator* comm, CUstream stream) {
    const auto fetch = [=] { comm->fetch(1, peer, reach(output, 0, count * SIZES[type]), count * SIZES[type]); };
    return add(comm, type, peer, {stream, [] {}, fetch, std::to_string(peer) + "-to-" + std::to_string(comm->rank), peer});
}
}
