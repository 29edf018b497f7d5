// Lets autograd compute gradients straight into shared memory, for `rankwise.optim`.
//
// A CPU tensor that is made in a backward pass, and has just the size of a free block on offer, gets that
// block and has it until it is freed. All other allocations go where they went before.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>
#include <pthread.h>
#include <torch/csrc/autograd/graph_task.h>

#include <mutex>
#include <unordered_map>
#include <vector>

namespace rankwise {

class BlockAllocator final : public c10::Allocator {
public:
    // `starts` are aligned places in `memory`, in bytes.
    static void offer(const at::Tensor& memory, std::vector<int64_t> starts, std::vector<int64_t> sizes) {
        BlockAllocator& self = installed();
        const std::lock_guard guard(self.mutex_);
        for (size_t block = 0; block < sizes.size(); ++block) {
            void* start = static_cast<char*>(memory.data_ptr()) + starts.at(block);
            self.offered_[sizes[block]].push_back({start, memory.storage()});
        }
    }

    // The caller's `memory` outlives the blocks' references to it, so none is freed under the lock.
    static void withdraw(const at::Tensor& memory) {
        BlockAllocator& self = installed();
        const std::lock_guard guard(self.mutex_);
        for (auto& [size, blocks] : self.offered_) {
            std::erase_if(blocks, [&](const Block& it) { return it.owner.is_alias_of(memory.storage()); });
        }
    }

    c10::DataPtr allocate(size_t size) override {
        void* block = torch::autograd::get_current_graph_task_id() != -1 ? take(size) : nullptr;
        return block ? c10::DataPtr(block, block, release, at::kCPU) : usual_->allocate(size);
    }

    c10::DeleterFnPtr raw_deleter() const override { return usual_->raw_deleter() ? release : nullptr; }

    bool is_simple_data_ptr(const c10::DataPtr& data) const override {
        return data.get_deleter() == release || usual_->is_simple_data_ptr(data);
    }

    void copy_data(void* into, const void* from, size_t size) const override { default_copy_data(into, from, size); }

private:
    struct Block {
        void* start;
        c10::Storage owner;
    };

    BlockAllocator() : usual_(c10::GetCPUAllocator()) {
        // The blocks are the parent's. They are leaked, since freeing a storage may take the GIL.
        const auto in_child = [] {
            (new decltype(offered_))->swap(installed().offered_);
            installed().mutex_.unlock();
        };
        pthread_atfork([] { installed().mutex_.lock(); }, [] { installed().mutex_.unlock(); }, in_child);
        c10::SetCPUAllocator(this);
    }

    // It stays for ever, since storages refer to it.
    static BlockAllocator& installed() {
        static auto* self = new BlockAllocator();
        return *self;
    }

    void* take(size_t size) {
        const std::lock_guard guard(mutex_);
        const auto found = offered_.find(size);
        if (found == offered_.end()) return nullptr;
        for (const Block& block : found->second) {
            if (lent_.try_emplace(block.start, block.owner).second) return block.start;
        }
        return nullptr;
    }

    static void release(void* start) {
        BlockAllocator& self = installed();
        std::unique_lock guard(self.mutex_);
        // It ends after the lock, as freeing a storage may take the GIL.
        const auto loan = self.lent_.extract(start);
        guard.unlock();
        if (!loan) self.usual_->raw_deallocate(start);
    }

    c10::Allocator* const usual_;
    std::mutex mutex_;
    std::unordered_map<size_t, std::vector<Block>> offered_;
    std::unordered_map<void*, c10::Storage> lent_;
};

}  // namespace rankwise
