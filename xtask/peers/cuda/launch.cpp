// Modules and launches. Blocks run one after another, last first, and their threads as fibres.
#undef _FORTIFY_SOURCE  // It forbids a jump to another stack.
#include <dlfcn.h>
#include <elf.h>
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <deque>
#include <vector>

#include "thread.h"
#include "model.h"

struct CUfunc_st {
    const model::Kernel* kernel;
    CUmodule module;
};

struct CUmod_st {
    int device, file;
    void* library;
    std::deque<CUfunc_st> functions;
    // Each launch shares it until it has run.
    std::shared_ptr<char> token = std::make_shared<char>();
};

namespace {

using model::Index;
using model::Thread;

constexpr size_t STACK = 256 << 10, MAX_PARAMETER_BYTES = 32764;
constexpr unsigned MAX_THREADS = 1024;

struct Fibre : Thread {
    enum { READY, WAITING, DONE } state;
    unsigned mask;
    bool has_stack = false;
    jmp_buf resume;
};

struct Block {
    const model::Kernel* kernel;
    void** parameters;
    std::vector<Fibre> fibres;
    std::vector<unsigned long long> exchange = std::vector<unsigned long long>(MAX_THREADS, ~0ull);
    char* stacks = (char*)mmap(nullptr, STACK * fibres.size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    Fibre* running = nullptr;
    jmp_buf scheduler = {};

    ~Block() { munmap(stacks, STACK * fibres.size()); }
};

thread_local Block* block;
std::atomic<size_t> loaded_modules;

void yield(Fibre* fibre) {
    if (!_setjmp(fibre->resume)) _longjmp(block->scheduler, 1);
}

void synchronize_threads(Thread* thread, unsigned mask) {
    Fibre* fibre = static_cast<Fibre*>(thread);
    if (mask && !(mask >> thread->number % 32 & 1)) model::misuse("a lane is missing from its own mask");
    fibre->state = Fibre::WAITING;
    fibre->mask = mask;
    yield(fibre);
}

// A fibre serves the same thread of every block.
void fibre_main() {
    for (Fibre* fibre = block->running;; yield(fibre)) {
        block->kernel->run(fibre, block->parameters);
        fibre->state = Fibre::DONE;
    }
}

void resume(Fibre* fibre) {
    block->running = fibre;
    if (_setjmp(block->scheduler)) return;
    if (fibre->has_stack) _longjmp(fibre->resume, 1);
    fibre->has_stack = true;
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = block->stacks + STACK * fibre->number;
    context.uc_stack.ss_size = STACK;
    makecontext(&context, fibre_main, 0);
    setcontext(&context);
}

// Frees the threads that wait with `first`, if all that it waits for have come or ended.
bool release(const Fibre& first) {
    const unsigned mask = first.mask, size = block->fibres.size();
    const unsigned begin = mask ? first.number & ~31u : 0, end = mask ? std::min(begin + 32, size) : size;
    const auto counts = [&](const Fibre& it) { return it.state != Fibre::DONE && (!mask || mask >> it.number % 32 & 1); };
    for (unsigned at = begin; at < end; at++) {
        const Fibre& it = block->fibres[at];
        if (counts(it) && (it.state != Fibre::WAITING || it.mask != mask)) return false;
    }
    for (unsigned at = begin; at < end; at++) {
        if (counts(block->fibres[at])) block->fibres[at].state = Fibre::READY;
    }
    return true;
}

// Both orders of threads are used, so that a missing barrier shows in one of them.
void run_block(bool is_backwards) {
    auto& fibres = block->fibres;
    for (bool is_live = true; is_live;) {
        for (size_t at = 0; at < fibres.size(); at++) {
            Fibre& fibre = fibres[is_backwards ? fibres.size() - 1 - at : at];
            if (fibre.state == Fibre::READY) resume(&fibre);
        }
        bool has_moved = is_live = false, has_tried_block = false;
        for (Fibre& fibre : fibres) {
            if (fibre.state != Fibre::WAITING || (!fibre.mask && has_tried_block)) continue;
            has_tried_block |= !fibre.mask;
            is_live = true;
            has_moved |= release(fibre);
        }
        if (is_live && !has_moved) model::misuse("the threads of a block wait at different barriers");
    }
}

Index unflatten(unsigned long long at, Index size) {
    return {unsigned(at % size.x), unsigned(at / size.x % size.y), unsigned(at / size.x / size.y)};
}

void run_grid(const model::Kernel* kernel, Index grid, Index size, void** parameters) {
    Block state{kernel, parameters, std::vector<Fibre>(size.x * size.y * size.z)};
    block = &state;
    for (auto at = 1ull * grid.x * grid.y * grid.z; at-- > 0;) {
        const Index place = unflatten(at, grid);
        for (unsigned number = 0; number < state.fibres.size(); number++) {
            Fibre& fibre = state.fibres[number];
            static_cast<Thread&>(fibre) = {unflatten(number, size), place, size, grid, number, state.exchange.data(), synchronize_threads};
            fibre.state = Fibre::READY;
            if (!kernel->has_barriers) kernel->run(&fibre, parameters);
        }
        if (kernel->has_barriers) run_block(at % 2);
    }
    block = nullptr;
}

}  // namespace

// Loading and unloading code may wait for the whole device, but nothing promises that they do.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
    NEED_DEVICE(device);
    Elf64_Ehdr header;
    if (std::strncmp((const char*)image, ELFMAG, SELFMAG)) return CUDA_ERROR_INVALID_IMAGE;
    std::memcpy(&header, image, sizeof header);
    model::synchronize_device(device);
    const ssize_t bytes = header.e_shoff + header.e_shnum * header.e_shentsize;
    const int file = memfd_create("kernel", MFD_CLOEXEC);
    const std::string path = "/proc/self/fd/" + std::to_string(file);
    void* library = write(file, image, bytes) == bytes ? dlopen(path.c_str(), RTLD_NOW) : nullptr;
    if (!library) return close(file), CUDA_ERROR_INVALID_IMAGE;
    *module = new CUmod_st{device, file, library, {}};
    loaded_modules++;
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
    NEED_DEVICE(device);
    if (device != module->device) return CUDA_ERROR_INVALID_CONTEXT;
    if (module->token.use_count() > 1) model::misuse("a module is unloaded while a kernel of it is queued");
    model::synchronize_device(device);
    loaded_modules--;
    dlclose(module->library);
    close(module->file);
    delete module;
    return CUDA_SUCCESS;
}

// For tests. The driver has no such function.
extern "C" size_t model_loaded_modules() { return loaded_modules; }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
    NEED_DEVICE(device);
    const auto* kernel = (const model::Kernel*)dlsym(module->library, (std::string("model_") + name).c_str());
    if (!kernel) return CUDA_ERROR_NOT_FOUND;
    *function = &module->functions.emplace_back(CUfunc_st{kernel, module});
    return CUDA_SUCCESS;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction, int threads, size_t) {
    NEED_DEVICE(device);
    *blocks = MAX_THREADS / threads;
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned x, unsigned y,
                        unsigned z, unsigned shared_bytes, CUstream stream, void** parameters, void** extra) {
    int device;
    TRY(model::stream_device(stream, &device));
    if (device != function->module->device) return CUDA_ERROR_INVALID_HANDLE;
    if (shared_bytes || extra) model::misuse("dynamic shared memory and `extra` are not modelled");
    const bool fits = grid_x - 1 < INT32_MAX && grid_y - 1 < 65535 && grid_z - 1 < 65535 && z <= 64 && 1ull * x * y * z - 1 < MAX_THREADS;
    if (!fits) return CUDA_ERROR_INVALID_VALUE;

    // Any word that is a device address is taken for a pointer.
    std::vector<std::vector<uintptr_t>> values;
    size_t total = 0;
    for (const unsigned long* size = function->kernel->parameter_sizes; *size; total += *size++) {
        auto& words = values.emplace_back((*size + 7) / 8);
        std::memcpy(words.data(), *parameters++, *size);
        for (uintptr_t& word : words) {
            if (model::is_device_address(word)) word = (uintptr_t)model::alias(word);
        }
    }
    if (total > MAX_PARAMETER_BYTES) return CUDA_ERROR_INVALID_VALUE;
    return model::submit(stream, [=, kernel = function->kernel, token = function->module->token]() mutable {
        std::vector<void*> pointers;
        for (auto& words : values) pointers.push_back(words.data());
        run_grid(kernel, {grid_x, grid_y, grid_z}, {x, y, z}, pointers.data());
        token.reset();
    });
}
