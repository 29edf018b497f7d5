// The sums of DDP's lazy buckets, which wait for the end of the backward pass.
//
// Only then may they write to the gradients. They run on the caller's thread, since on one host a sum is
// computation like any other, and another thread would only take the core from it. Any other call of this
// process starts them first, in their buckets, so peers see the same calls in the same order either way.
#pragma once

#include <torch/csrc/autograd/engine.h>

#include <deque>

#include "operation.hpp"

namespace rankwise {

class Postponed {
    using Handle = std::shared_ptr<Operation>;

public:
    // Whether this all-reduce, which is an asynchronous sum, is DDP's of a bucket that it has just filled.
    static bool suits(const RwGroup* group, const Tensor& tensor) {
        if (!is_lazy(tensor) || !current_parameter().defined()) return false;
        const BucketLock lock;
        const Bucket* bucket = Bucket::of(tensor);
        return bucket && bucket->is_noted_in_full(tensor) && api->is_on_one_host(group);
    }

    // Whether it is DDP's count of the parameters in use, which follows the last bucket and may stay behind it.
    static bool may_follow(const Tensor& tensor) {
        if (is_empty_.load(std::memory_order_relaxed)) return false;
        if (tensor.scalar_type() != at::kInt || !tensor.is_cpu() || is_known_to_python(tensor)) return false;
        const BucketLock lock;
        return !queue_.empty() && queue_.back().is_last && current_parameter().defined();
    }

    static void add(const std::shared_ptr<RwGroup>& group, const Handle& operation) {
        const BucketLock lock;
        const Bucket* bucket = Bucket::of(operation->outputs[0]);
        operation->postpone(group, start_all);
        queue_.push_back({operation, bucket ? bucket->model() : queue_.back().model, bucket && bucket->is_last()});
        is_empty_ = false;
        if (!bucket) return;
        // The last bucket's runs just before DDP's own callback, which copies the results out.
        const auto pass = std::make_shared<InPass>(operation);
        torch::autograd::Engine::get_default_engine().queue_callback([pass] { conclude(pass->operation); });
    }

    static void start_all() {
        if (is_empty_.load(std::memory_order_relaxed)) return;
        const BucketLock lock;
        while (!queue_.empty()) take_next(false)->end_postponement(false);
        is_empty_ = true;
    }

private:
    struct Entry {
        Handle operation;
        int64_t model;
        bool is_last;
    };

    // A backward pass that raises drops its callbacks, and peers may be waiting.
    struct InPass {
        explicit InPass(Handle operation) : operation(std::move(operation)) {}

        ~InPass() {
            if (operation->is_postponed()) start_all();
        }

        const Handle operation;
    };

    // Takes the first off the queue, with its plan made.
    static Handle take_next(bool in_gradients) {
        const Handle operation = std::move(queue_.front().operation);
        BucketLock::discard(operation);
        queue_.pop_front();
        if (Bucket* bucket = Bucket::of(operation->outputs[0])) {
            operation->plan.bytes = operation->outputs[0].nbytes();
            operation->plan.procedure = [sum = bucket->take_summands(in_gradients)](const RwGroup* group, int64_t) {
                pass_on(api->sum_concatenated(group, sum.parts.data(), sum.parts.size(), sum.factor));
            };
        }
        return operation;
    }

    // The backward pass in which `operation` was postponed has ended.
    static void conclude(const Handle& operation) {
        // They leave the queue together, or another thread's call could start the second before the first has run.
        std::vector<std::pair<Handle, bool>> due;
        {
            const BucketLock lock;
            const auto entry = std::ranges::find(queue_, operation, &Entry::operation);
            const auto is_its_last = [&](const Entry& it) { return it.model == entry->model && it.is_last; };
            const auto last = std::find_if(entry, queue_.end(), is_its_last);
            // With no last bucket, this pass is one inside another, and the wait below starts the sums in their
            // buckets.
            if (last != queue_.end()) {
                if (last != entry) return;
                const int64_t model = entry->model;
                // Another model's buckets have to keep their turn.
                for (auto count = last - queue_.begin() + 1;
                     count > 0 || (!queue_.empty() && queue_.front().model == model); --count) {
                    const bool is_own = queue_.front().model == model;
                    due.emplace_back(take_next(is_own), is_own);
                }
                is_empty_ = queue_.empty();
            }
        }
        std::exception_ptr failure;
        for (const auto& [it, is_own] : due) {
            it->end_postponement(is_own && !failure);
            if (is_own && !failure) failure = it->exception();
        }
        if (failure) std::rethrow_exception(failure);
        // DDP's own wait would be deaf to Ctrl-C.
        operation->wait(0);
    }

    static inline std::deque<Entry>& queue_ = *new std::deque<Entry>;
    static inline std::atomic<bool> is_empty_ = true;
};

}  // namespace rankwise
