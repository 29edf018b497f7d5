// A group's collectives that nobody has waited for yet.
//
// The library keeps those on a GPU in order, but not PyTorch's copies around them, which are on the calls' streams.
#pragma once

#include "operation.hpp"

namespace rankwise {

class Backlog {
public:
    using Operations = std::vector<std::shared_ptr<Operation>>;

    // Makes the stream of `next` wait for those whose outputs it uses, where either has copies.
    void order(const Operation& next, at::TensorList inputs) {
        if (!next.plan.stream) return;
        for (const auto& it : unsettled()) {
            if (!it->owes_copies() && next.plan.before.empty()) continue;
            if (share_memory(it->outputs, inputs) || share_memory(it->outputs, next.outputs))
                it->precede(*next.plan.stream);
        }
    }

    void add(const std::shared_ptr<Operation>& operation) {
        const std::lock_guard lock(mutex_);
        operations_.push_back(operation);
        is_empty_ = false;
    }

    void clear() {
        const std::lock_guard lock(mutex_);
        operations_.clear();
        last_on_cpu_.reset();
    }

    // The CPU's asynchronous collectives end in order, so the last stands for all.
    void note_on_cpu(const std::shared_ptr<Operation>& operation) {
        const std::lock_guard lock(mutex_);
        last_on_cpu_ = operation;
    }

    std::shared_ptr<Operation> last_on_cpu() {
        const std::lock_guard lock(mutex_);
        return std::exchange(last_on_cpu_, {}).lock();
    }

    Operations unsettled() {
        if (is_empty_.load(std::memory_order_relaxed)) return {};
        Operations found, settled;  // Their tensors may take the GIL as they go, so they outlive the lock.
        const std::lock_guard lock(mutex_);
        for (const auto& entry : operations_) {
            if (auto it = entry.lock()) (it->is_settled() ? settled : found).push_back(std::move(it));
        }
        operations_.assign(found.begin(), found.end());
        is_empty_ = found.empty();
        return found;
    }

private:
    static bool share_memory(at::TensorList these, at::TensorList those) {
        return std::ranges::any_of(these, [&](const Tensor& a) {
            return std::ranges::any_of(those, [&](const Tensor& b) { return b.has_storage() && a.is_alias_of(b); });
        });
    }

    std::atomic<bool> is_empty_ = true;
    std::mutex mutex_;
    std::vector<std::weak_ptr<Operation>> operations_;
    std::weak_ptr<Operation> last_on_cpu_;
};

}  // namespace rankwise
