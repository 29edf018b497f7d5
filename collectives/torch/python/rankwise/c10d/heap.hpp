// Has glibc keep the memory of gradients from one step to the next.
//
// `zero_grad` frees them all, glibc gives that much back to the kernel, and the next backward pass takes
// a fault for every page. That costs several times what the sums do. glibc raises its own thresholds as a
// program frees larger blocks, but only so far, and this goes on from there.
#pragma once

#include <malloc.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <string_view>

namespace rankwise {

class Heap {
public:
    // Counts the bytes on the host that a backward pass reduces.
    static void note_reduction(size_t bytes) {
        const int pass = torch::autograd::get_current_graph_task_id();
        if (pass == -1) return;
        const std::lock_guard lock(mutex_);
        if (std::exchange(pass_, pass) != pass) reduced_ = 0;
        reduced_ += bytes;
        // As much again is for the activations, and the copies that FSDP makes.
        const size_t wanted = std::min(GLIBC_KEPT_BYTES + 2 * reduced_, MAX_KEPT_BYTES);
        if (reduced_ >= MIN_REDUCED_BYTES && wanted > kept_) keep(wanted);
    }

    static void give_back() {
        const std::lock_guard lock(mutex_);
        if (kept_ > GLIBC_KEPT_BYTES) keep(GLIBC_KEPT_BYTES);
    }

private:
    // The most that glibc would choose.
    static constexpr size_t GLIBC_BLOCK_BYTES = 32 << 20, GLIBC_KEPT_BYTES = 2 * GLIBC_BLOCK_BYTES;
    static constexpr size_t MIN_REDUCED_BYTES = 1 << 20, MAX_KEPT_BYTES = 1 << 30;

    static bool is_tuned_by_user() {
        const char* tunables = std::getenv("GLIBC_TUNABLES");
        const auto names = {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TOP_PAD_", "MALLOC_MMAP_MAX_"};
        return std::ranges::any_of(names, [](const char* name) { return std::getenv(name); }) ||
               (tunables && std::string_view(tunables).find("glibc.malloc.") != std::string_view::npos);
    }

    static void keep(size_t bytes) {
        static const bool is_tuned = is_tuned_by_user();
        if (is_tuned) return;
        [[maybe_unused]] const bool is_less = std::exchange(kept_, bytes) > bytes;
#ifdef __GLIBC__
        // Setting one stops glibc from adjusting the other.
        mallopt(M_MMAP_THRESHOLD, GLIBC_BLOCK_BYTES);
        mallopt(M_TRIM_THRESHOLD, int(bytes));
        if (is_less) malloc_trim(0);
#endif
    }

    static inline std::mutex mutex_;
    static inline int pass_ = -1;
    static inline size_t reduced_ = 0, kept_ = 0;
};

}  // namespace rankwise
