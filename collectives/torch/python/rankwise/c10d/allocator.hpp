// Lets autograd compute gradients straight into shared memory, for `rankwise.optim`.
//
// A CPU tensor that is made in a backward pass, and has just the size of a free block on offer, gets that
// block and has it until it is freed. All other allocations go where they went before.
// A forked child has private memory in place of the blocks, with their values at the fork.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>
#include <pthread.h>
#include <sys/mman.h>
#include <torch/csrc/autograd/graph_task.h>

#include <cstring>
#include <mutex>
#include <unordered_map>
#include <vector>

namespace rankwise {

class BlockAllocator final : public c10::Allocator {
public:
    // `memory` is a whole mapping, and `starts` are aligned places in it, in bytes.
    static void offer(const at::Tensor& memory, std::vector<int64_t> starts, std::vector<int64_t> sizes) {
        BlockAllocator& self = installed();
        const std::lock_guard guard(self.mutex_);
        self.snapshots_.clear();
        for (size_t block = 0; block < sizes.size(); ++block) {
            void* start = static_cast<char*>(memory.data_ptr()) + starts.at(block);
            self.offered_[sizes[block]].push_back({start, size_t(sizes[block]), memory.storage()});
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
        size_t size;
        c10::Storage owner;
    };

    // What a child gets in place of one mapping. Only the pages of lent blocks take memory.
    class Snapshot {
    public:
        explicit Snapshot(const c10::Storage& of)
            : shared_(static_cast<char*>(of.mutable_data())),
              size_(of.nbytes()),
              pages_(mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)) {
        }

        Snapshot(const Snapshot&) = delete;

        ~Snapshot() {
            if (pages_ != MAP_FAILED) munmap(pages_, size_);
        }

        // It leaves equal pages alone, so that a loader's workers have one copy among them.
        void update(const Block& block) {
            if (pages_ == MAP_FAILED) return;
            void* copy = static_cast<char*>(pages_) + (static_cast<char*>(block.start) - shared_);
            if (std::memcmp(copy, block.start, block.size)) std::memcpy(copy, block.start, block.size);
        }

        // Even a child that has run out of memory must not write to its parent's.
        void install() {
            const int flags = MREMAP_MAYMOVE | MREMAP_FIXED;
            if (pages_ == MAP_FAILED || mremap(pages_, size_, size_, flags, shared_) == MAP_FAILED)
                mprotect(shared_, size_, PROT_READ);
            pages_ = MAP_FAILED;
        }

    private:
        char* const shared_;
        const size_t size_;
        void* pages_;
    };

    BlockAllocator() : usual_(c10::GetCPUAllocator()) {
        pthread_atfork(before_fork, [] { installed().mutex_.unlock(); }, in_child);
        c10::SetCPUAllocator(this);
    }

    // The child can't make the copies, as its parent goes on meanwhile.
    static void before_fork() {
        BlockAllocator& self = installed();
        self.mutex_.lock();
        for (const auto& [start, block] : self.lent_)
            self.snapshots_.try_emplace(block.owner.data(), block.owner).first->second.update(block);
    }

    static void in_child() {
        BlockAllocator& self = installed();
        for (auto& [memory, snapshot] : self.snapshots_) snapshot.install();
        self.snapshots_.clear();
        // The free blocks are the parent's. They are leaked, since freeing a storage may take the GIL.
        (new decltype(offered_))->swap(self.offered_);
        self.mutex_.unlock();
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
            if (lent_.try_emplace(block.start, block).second) return block.start;
        }
        return nullptr;
    }

    static void release(void* start) {
        BlockAllocator& self = installed();
        std::unique_lock guard(self.mutex_);
        // It ends after the lock, as freeing a storage may take the GIL.
        const auto loan = self.lent_.extract(start);
        if (loan) self.snapshots_.clear();
        guard.unlock();
        if (!loan) self.usual_->raw_deallocate(start);
    }

    c10::Allocator* const usual_;
    std::mutex mutex_;
    std::unordered_map<size_t, std::vector<Block>> offered_;
    std::unordered_map<void*, Block> lent_;
    // They last from a fork until blocks are offered or one comes back.
    std::unordered_map<const void*, Snapshot> snapshots_;
};

}  // namespace rankwise
