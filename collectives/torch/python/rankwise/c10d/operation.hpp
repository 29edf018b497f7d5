// A plan under way. It holds the tensors, and outlives its `Work` if it must.
#pragma once

#include <ATen/core/ivalue.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <cxxabi.h>
#include <unistd.h>

#include <atomic>
#include <mutex>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "plan.hpp"

namespace rankwise {

using Future = c10::intrusive_ptr<c10::ivalue::Future>;

// An elastic job gets over a failure without a word, so no stream may go on before an operation has succeeded.
inline std::atomic<bool> is_in_elastic_job = false;

class Operation : public std::enable_shared_from_this<Operation> {
public:
    // How one that is started goes. With the last two, the group has NCCL.
    enum class Way { message, staged, beside_stream, in_stream };

    Operation(int rank, int size, Tensors outputs) : plan(rank, size), outputs(std::move(outputs)) {}

    // Once the operation has been launched, only it may use this.
    Plan plan;
    const Tensors outputs;
    // With more than one, the future's value is a list of lists.
    size_t output_lists = 1;
    // In milliseconds, if the call has one of its own.
    int64_t timeout = 0;
    // Ends its event in PyTorch's profiler.
    std::function<void()> end_event;

    void run(const RwGroup* group) {
        stream_ = plan.stream;
        check(attempt(group));
        mark_written();
    }

    // On the host, the copies are made in the group's order too.
    void start_as_task(const std::shared_ptr<RwGroup>& group) {
        group_ = group;
        const auto task = [](void* context) {
            auto* self = static_cast<Operation*>(context);
            return self->attempt(self->group_.get());
        };
        RwPending* pending = nullptr;
        check(api->start_task(group.get(), task, this, plan.bytes, &pending));
        pending_.reset(pending);
    }

    // It has no place in the group's order yet. `hurry` leads to `end_postponement`, which gives it one.
    void postpone(const std::shared_ptr<RwGroup>& group, void (*hurry)()) {
        group_ = group;
        hurry_ = hurry;
        is_postponed_ = true;
    }

    bool is_postponed() const { return is_postponed_; }

    const RwGroup* group() const { return group_.get(); }

    // Runs it on this thread, or else starts it. An error is left to `wait`.
    void end_postponement(bool runs_here) {
        try {
            runs_here ? run(group_.get()) : start_as_task(group_);
        } catch (const std::exception&) {
            failure_ = std::current_exception();
        }
        is_postponed_ = false;
        outputs_future();  // DDP has it already, and this sees to its completion.
    }

    void start(const RwGroup* group, Way way) {
        stream_ = plan.stream;
        way_ = way;
        perform(plan.before);
        const auto steps = plan.raw_steps();
        RwPending* pending = nullptr;
        check(api->start(group, steps.data(), steps.size(), raw(stream_), way == Way::in_stream, &pending));
        pending_.reset(pending);
        owes_copies_ = !plan.after.empty();
        wait_limit_ = timeout;
        if (owes_copies_ && way != Way::in_stream) watch();
    }

    // Adds it to a CUDA graph, on a branch that waiting joins again.
    void capture(const RwGroup* group, const c10::Stream& branch) {
        const c10::Stream trunk = *std::exchange(plan.stream, branch);
        const auto order = [](const c10::Stream& first, const c10::Stream& second) {
            c10::Event event(first.device_type());
            event.record(first);
            event.block(second);
        };
        order(trunk, branch);
        try {
            const c10::StreamGuard guard(branch);
            run(group);
        } catch (const std::exception&) {
            order(branch, trunk);  // Or the capture could not be ended.
            throw;
        }
        written_.emplace(branch.device_type()).record(branch);
    }

    bool is_completed() {
        if (is_postponed_) return false;
        if (pending_ && !api->is_completed(pending_.get())) return false;
        settle();
        if (stream_) follow_writes(current_stream());
        return true;
    }

    bool has_been_waited_for() const { return has_been_waited_for_; }

    // Whether its outputs are written, or some stream has been made to wait for them.
    bool is_settled() const { return !pending_ || is_finished_ || has_been_waited_for_; }

    bool owes_copies() const { return owes_copies_; }

    // Null unless it is known to have failed.
    RwError* error() const {
        if (!pending_) return nullptr;
        if (!owes_copies_ && !copy_error_.empty()) return api->refusal(bytes(copy_error_));
        return api->error(pending_.get());
    }

    int64_t source() const { return pending_ ? api->source(pending_.get()) : -1; }

    // With a GPU and no limit, the current stream waits and the host goes on.
    void wait(int64_t limit) {
        if (is_postponed_) hurry_();
        while (is_postponed_) usleep(100);  // Another thread is running it.
        if (limit <= 0) limit = wait_limit_;
        if (pending_ && stream_ && limit <= 0 && (is_queued() || !(future() || is_in_elastic_job))) {
            precede(current_stream());
        } else {
            if (pending_) check(api->wait(pending_.get(), limit));
            finish();
            if (const Future future = this->future()) future->wait();  // Another thread may be completing it.
            if (stream_) follow_writes(current_stream());
            if (pending_) drop_plan();
        }
        if (failure_) std::rethrow_exception(failure_);
        check(error());
        has_been_waited_for_.store(true, std::memory_order_relaxed);
    }

    // Makes a stream wait for the outputs, or else the host for a failure.
    void precede(const c10::Stream& stream) {
        if (owes_copies_) {
            check(api->precede(pending_.get(), raw(stream_)));
            copy_back();
        }
        check(api->precede(pending_.get(), raw(stream)));
        follow_writes(stream);
        // A message's failure must still be noted.
        if (way_ == Way::message || stream != *stream_ || !leave_memory_to_stream()) return void(watch());
        is_let_go_ = true;
        drop_plan();
    }

    // Makes the copies that it owes, and leaves an error to its `Work`.
    void catch_up() {
        if (!owes_copies_) return;
        is_queued() ? precede(*stream_) : await_end();
    }

    // Waits on the host, and leaves an error to its `Work`.
    void await_end() {
        if (pending_) check(api->wait(pending_.get(), 0));
        settle();
    }

    // Its value is the outputs.
    Future outputs_future() {
        std::vector<c10::Device> devices;
        if (stream_) devices.push_back(stream_->device());
        const c10::TypePtr list = c10::ListType::ofTensors();
        return promise(outputs_future_, output_lists > 1 ? c10::ListType::create(list) : list, std::move(devices));
    }

    // Its value is a `WorkResult`.
    Future result_future() { return promise(result_future_, c10::AnyEnumType::get(), {}); }

    // Has it finished, and kept alive until then, with nobody waiting. False if no thread can do that.
    bool watch() {
        if (!api->is_attended(pending_.get())) return false;
        if (is_watched_.exchange(true)) return true;
        const auto callback = [](void* context, bool may_release) {
            auto* self = static_cast<std::shared_ptr<Operation>*>(context);
            try {
                // Or PyTorch would go back to GPU 0 after each use of another, and make a context there.
                if (const auto& stream = (*self)->stream_) (*self)->gpu().setDevice(stream->device());
                (*self)->finish();
                if (may_release) (*self)->drop_plan();
            } catch (const abi::__forced_unwind&) {
                // Python is going, and ends the threads that want its lock. Rust's frames can't take that.
                while (true) pause();
            } catch (const std::exception& error) {
                LOG(ERROR) << "rankwise: cannot complete a future: " << error.what();
            }
            if (may_release) delete self;
        };
        api->when_completed(pending_.get(), callback, new std::shared_ptr<Operation>(shared_from_this()));
        return true;
    }

    // Has it finished as soon as it ends.
    void finish_unasked() {
        if (!is_postponed_) pending_ ? void(watch()) : finish();
    }

    // Its `Work` is gone.
    void abandon() {
        if (is_postponed_ || !pending_ || is_finished_ || is_let_go_) return;
        if (!watch() && !api->is_completed(pending_.get())) new std::shared_ptr<Operation>(shared_from_this());
    }

    // It has ended: writes the outputs, and completes the futures.
    void finish() {
        settle();
        is_finished_ = true;
        // One at a time, since the callbacks of the first may wait for this operation.
        if (const Future future = claim(outputs_future_)) complete(*future);
        if (const Future future = claim(result_future_))
            future->markCompleted(int64_t(has_failed() ? c10d::WorkResult::COMM_ERROR : c10d::WorkResult::SUCCESS));
    }

    std::exception_ptr exception() const {
        if (is_postponed_) return nullptr;
        if (failure_) return failure_;
        try {
            check(error());
            return nullptr;
        } catch (const c10::Error&) {
            return std::current_exception();
        }
    }

private:
    struct Promise {
        Future future;
        std::atomic<bool> is_made = false;
        bool is_claimed = false;
    };

    static const char* text_of(const std::exception& error) {
        const auto* pytorchs = dynamic_cast<const c10::Error*>(&error);
        return pytorchs ? pytorchs->what_without_backtrace() : error.what();
    }

    RwError* attempt(const RwGroup* group) const {
        try {
            plan.run(group, timeout);
            return nullptr;
        } catch (const Failed& failed) {
            return failed.error;
        } catch (const Refusal& refusal) {
            return api->refusal(bytes(refusal.what()));
        } catch (const std::exception& error) {
            // It may have stopped half way, and peers would take this rank's next call for the rest.
            const RwBytes reason = bytes(text_of(error));
            api->abort(group, reason);
            return api->refusal(reason);
        }
    }

    // Whether a stream can be made to wait for it with no waiting on the host.
    bool is_queued() const { return way_ == Way::beside_stream || way_ == Way::in_stream; }

    bool has_failed() const { return failure_ || Owned<RwError>(error()); }

    c10::impl::VirtualGuardImpl gpu() const { return {stream_->device_type()}; }

    c10::Stream current_stream() const { return gpu().getStream(stream_->device()); }

    Future future() {
        const std::lock_guard lock(mutex_);
        return outputs_future_.future;
    }

    Future claim(Promise& it) {
        if (!it.is_made) return {};
        const std::lock_guard lock(mutex_);
        return std::exchange(it.is_claimed, true) ? Future() : it.future;
    }

    Future promise(Promise& it, c10::TypePtr type, std::vector<c10::Device> devices) {
        std::unique_lock lock(mutex_);
        if (!it.future) it.future = c10::make_intrusive<c10::ivalue::Future>(std::move(type), std::move(devices));
        const Future future = it.future;
        it.is_made = true;
        lock.unlock();
        if (is_postponed_) return future;
        if (is_queued() && &it == &outputs_future_ && !is_finished_) {
            // As with NCCL, the future is complete at once, and its users' streams do the waiting.
            if (const Future unclaimed = claim(it)) complete(*unclaimed);
            return future;
        }
        if (pending_ && !is_finished_) {
            if (watch()) return future;
            check(api->wait(pending_.get(), 0));
        }
        finish();
        return future;
    }

    c10::IValue value() const {
        if (output_lists == 1) return outputs;
        const size_t each = outputs.size() / output_lists;
        c10::List<c10::List<Tensor>> lists;
        for (size_t index = 0; index < output_lists; ++index)
            lists.push_back(c10::List<Tensor>(at::TensorList(outputs).slice(index * each, each)));
        return lists;
    }

    void complete(c10::ivalue::Future& future) {
        try {
            // The future's users wait for the current stream, which should have no computation on it.
            // A program's own streams come from the pool of low priority, unless it asks otherwise.
            c10::OptionalStreamGuard guard;
            if (stream_) {
                const c10::Stream stream = gpu().getStreamFromGlobalPool(stream_->device(), true);
                is_queued() && !is_finished_ ? precede(stream) : follow_writes(stream);
                guard.reset_stream(stream);
            }
            if (const std::exception_ptr failure = exception()) return future.setError(failure);
            future.markCompleted(value());
        } catch (const std::exception&) {
            future.setErrorIfNeeded(std::current_exception());
        }
    }

    void settle() {
        if (owes_copies_) copy_back();
        std::unique_lock lock(mutex_);
        const auto end = std::exchange(end_event, nullptr);
        if (end) end();
    }

    // A GPU does it on the call's stream.
    void copy_back() {
        const std::lock_guard lock(mutex_);
        if (!owes_copies_) return;
        try {
            if (!has_failed()) {
                const c10::OptionalStreamGuard guard(stream_);
                perform(plan.after);
                mark_written();
            }
        } catch (const std::exception& error) {
            copy_error_ = c10::str("cannot write the operation's output: ", text_of(error));
            LOG(ERROR) << "rankwise: " << copy_error_;  // Nobody may be waiting.
        }
        owes_copies_ = false;
    }

    void mark_written() {
        if (!stream_ || (plan.after.empty() && !plan.procedure)) return;
        written_.emplace(stream_->device_type()).record(*stream_);
        // The copies outlast the operation, and an output's memory may be another stream's to reuse.
        for (const Copy& copy : plan.after) gpu().recordDataPtrOnStream(copy.to.storage().data_ptr(), *stream_);
    }

    // Has PyTorch reuse the plan's memory only behind the call's stream. False if some is not PyTorch's.
    bool leave_memory_to_stream() {
        const std::lock_guard lock(mutex_);
        return std::ranges::all_of(plan.storages(), [&](const c10::Storage& it) {
            gpu().recordDataPtrOnStream(it.data_ptr(), *stream_);
            return it.allocator() != nullptr;
        });
    }

    // It has finished or been let go, so a `Work` that is kept need not hold the inputs and stand-ins.
    void drop_plan() {
        Plan spent(0, 0);  // Its tensors may take the GIL as they go, so it outlives the lock.
        const std::lock_guard lock(mutex_);
        std::swap(plan, spent);
    }

    void follow_writes(const c10::Stream& stream) {
        const std::lock_guard lock(mutex_);
        if (written_) written_->block(stream);
    }

    std::shared_ptr<RwGroup> group_;
    Owned<RwPending> pending_;
    std::optional<c10::Stream> stream_;
    Way way_ = Way::staged;
    int64_t wait_limit_ = 0;
    std::atomic<bool> owes_copies_ = false, is_watched_ = false, is_finished_ = false, has_been_waited_for_ = false;
    std::atomic<bool> is_postponed_ = false;
    // Whether the call's stream waits for it, so that its tensors need no holding.
    std::atomic<bool> is_let_go_ = false;
    void (*hurry_)() = nullptr;
    // What `end_postponement` could not throw.
    std::exception_ptr failure_;
    std::mutex mutex_;
    Promise outputs_future_, result_future_;
    // It is set before `owes_copies_` is cleared.
    std::string copy_error_;
    // On a GPU, the end of what PyTorch itself writes to the outputs.
    std::optional<c10::Event> written_;
};

}  // namespace rankwise
