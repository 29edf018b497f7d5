// The sums of DDP's lazy buckets, which wait for the end of the backward pass.
//
// Only then may they write to the gradients. They run on the caller's thread, since on one host a sum is
// computation like any other, and another thread would only take the core from it. Any other call of this
// process starts them first, in their buckets, so peers see the same calls in the same order either way.
#pragma once

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/engine.h>

#include <deque>
#include <list>
#include <thread>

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

    static void start_all() { precede(nullptr); }

    // Starts all. Afterwards a call in `group`, if there is one, comes behind the sums that another thread is running.
    static void precede(const RwGroup* group) {
        while (!is_empty_.load(std::memory_order_acquire)) {
            {
                const BucketLock lock;
                const auto must_wait = [](const Entry& it) { return is_run_elsewhere(it.operation->group()); };
                if (!is_run_elsewhere(group) && std::ranges::none_of(queue_, must_wait)) {
                    while (!queue_.empty()) take_next(false)->end_postponement(false);
                    is_empty_ = running_.empty();
                    return;
                }
            }
            usleep(100);
        }
    }

private:
    struct Entry {
        Handle operation;
        int64_t model;
        bool is_last;
    };

    // The sums that a thread has taken off the queue to run them, each with whether it is of that thread's model.
    struct Run {
        std::vector<std::pair<Handle, bool>> due;
        std::thread::id thread = std::this_thread::get_id();
        pid_t process = getpid();
    };

    static bool is_run_elsewhere(const RwGroup* group) {
        const auto is_ahead = [&](const auto& it) { return it.first->group() == group && it.first->is_postponed(); };
        return std::ranges::any_of(running_, [&](const Run* run) {
            const bool is_elsewhere = run->thread != std::this_thread::get_id() && run->process == getpid();
            return is_elsewhere && std::ranges::any_of(run->due, is_ahead);
        });
    }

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
        Run run;
        const auto end = c10::make_scope_exit([&] {
            const BucketLock lock;
            running_.remove(&run);
            is_empty_ = queue_.empty() && running_.empty();
        });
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
                    run.due.emplace_back(take_next(is_own), is_own);
                }
                running_.push_back(&run);
            }
        }
        std::exception_ptr failure;
        for (const auto& [it, is_own] : run.due) {
            it->end_postponement(is_own && !failure);
            if (is_own && !failure) failure = it->exception();
        }
        if (failure) std::rethrow_exception(failure);
        // DDP's own wait would be deaf to Ctrl-C.
        operation->wait(0);
    }

    static inline std::deque<Entry>& queue_ = *new std::deque<Entry>;
    static inline std::list<const Run*>& running_ = *new std::list<const Run*>;
    // Whether both are.
    static inline std::atomic<bool> is_empty_ = true;
};

}  // namespace rankwise
