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

class Operation : public std::enable_shared_from_this<Operation> {
public:
    Operation(int rank, int size, Tensors outputs) : plan(rank, size), outputs(std::move(outputs)) {}

    Plan plan;
    const Tensors outputs;
    // In milliseconds, if the call has one of its own.
    int64_t timeout = 0;
    // Ends its event in PyTorch's profiler.
    std::function<void()> end_event;

    void run(const RwGroup* group) {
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

    void start(const RwGroup* group) {
        perform(plan.before);
        const auto steps = plan.raw_steps();
        RwPending* pending = nullptr;
        check(api->start(group, steps.data(), steps.size(), raw(plan.stream), &pending));
        pending_.reset(pending);
        owes_copies_ = !plan.after.empty();
        wait_limit_ = timeout;
        if (owes_copies_) watch();
    }

    bool is_completed() {
        if (pending_ && !api->is_completed(pending_.get())) return false;
        settle();
        return true;
    }

    // It has ended. Null if it went well.
    RwError* error() const { return pending_ ? api->error(pending_.get()) : nullptr; }

    int64_t source() const { return pending_ ? api->source(pending_.get()) : -1; }

    // With a GPU and no limit, the current stream waits and the host goes on.
    void wait(int64_t limit) {
        if (limit <= 0) limit = wait_limit_;
        if (pending_ && plan.stream && limit <= 0 && !future()) {
            if (owes_copies_) {
                check(api->precede(pending_.get(), raw(plan.stream)));
                copy_back();
            }
            check(api->precede(pending_.get(), raw(current_stream())));
            watch();  // So that a later failure is reported.
        } else {
            if (pending_) check(api->wait(pending_.get(), limit));
            finish();
            if (const Future future = this->future()) future->wait();  // Another thread may be completing it.
        }
        check(error());
        if (plan.stream) follow_writes(current_stream());
    }

    // Its value is the outputs.
    Future outputs_future() {
        std::vector<c10::Device> devices;
        if (plan.stream) devices.push_back(plan.stream->device());
        return promise(outputs_future_, c10::ListType::ofTensors(), std::move(devices));
    }

    // Its value is a `WorkResult`.
    Future result_future() { return promise(result_future_, c10::AnyEnumType::get(), {}); }

    // Has it finished, and kept alive until then, with nobody waiting.
    void watch() {
        if (is_watched_.exchange(true)) return;
        const auto callback = [](void* context, bool may_release) {
            auto* self = static_cast<std::shared_ptr<Operation>*>(context);
            try {
                (*self)->finish();
            } catch (const abi::__forced_unwind&) {
                // Python is going, and ends the threads that want its lock. Rust's frames can't take that.
                while (true) pause();
            } catch (const std::exception& error) {
                LOG(ERROR) << "rankwise: cannot complete a future: " << error.what();
            }
            if (may_release) delete self;
        };
        auto* self = new std::shared_ptr<Operation>(shared_from_this());
        if (api->when_completed(pending_.get(), callback, self)) return;
        is_unattended_ = true;
        delete self;
    }

    // Has it finished as soon as it ends.
    void finish_unasked() { pending_ ? watch() : finish(); }

    // Its `Work` is gone.
    void abandon() {
        if (!pending_ || is_finished_) return;
        watch();
        if (is_unattended_ && !is_completed()) new std::shared_ptr<Operation>(shared_from_this());
    }

    // It has ended: writes the outputs, and completes the futures.
    void finish() {
        settle();
        std::unique_lock lock(mutex_);
        is_finished_ = true;
        const Future outputs_future = claim(outputs_future_), result_future = claim(result_future_);
        lock.unlock();
        if (result_future)
            result_future->markCompleted(
                int64_t(has_failed() ? c10d::WorkResult::COMM_ERROR : c10d::WorkResult::SUCCESS));
        if (outputs_future) complete(*outputs_future);
    }

    std::exception_ptr exception() const {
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
        bool is_claimed = false;
    };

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
            const auto* ours = dynamic_cast<const c10::Error*>(&error);
            const RwBytes reason = bytes(ours ? ours->what_without_backtrace() : error.what());
            api->abort(group, reason);
            return api->refusal(reason);
        }
    }

    bool has_failed() const { return bool(Owned<RwError>(error())); }

    c10::Stream current_stream() const {
        return c10::impl::VirtualGuardImpl(plan.stream->device_type()).getStream(plan.stream->device());
    }

    Future future() {
        const std::lock_guard lock(mutex_);
        return outputs_future_.future;
    }

    static Future claim(Promise& it) { return it.future && !std::exchange(it.is_claimed, true) ? it.future : Future(); }

    Future promise(Promise& it, c10::TypePtr type, std::vector<c10::Device> devices) {
        std::unique_lock lock(mutex_);
        if (!it.future) it.future = c10::make_intrusive<c10::ivalue::Future>(std::move(type), std::move(devices));
        const Future future = it.future;
        const bool is_finished = is_finished_ || !pending_;
        lock.unlock();
        if (!is_finished) watch();
        if (is_unattended_) check(api->wait(pending_.get(), 0));
        if (is_finished || is_unattended_) finish();
        return future;
    }

    void complete(c10::ivalue::Future& future) {
        if (const std::exception_ptr failure = exception()) return future.setError(failure);
        // The future's users wait for the current stream, which should have no computation on it.
        c10::OptionalStreamGuard guard;
        if (plan.stream) {
            guard.reset_stream(
                c10::impl::VirtualGuardImpl(plan.stream->device_type()).getStreamFromGlobalPool(plan.stream->device()));
            follow_writes(*guard.current_stream());
        }
        future.markCompleted(c10::IValue(outputs));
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
        if (!has_failed()) {
            const c10::OptionalStreamGuard guard(plan.stream);
            perform(plan.after);
            mark_written();
        }
        owes_copies_ = false;
    }

    void mark_written() {
        if (plan.stream) written_.emplace(plan.stream->device_type()).record(*plan.stream);
    }

    void follow_writes(const c10::Stream& stream) {
        const std::lock_guard lock(mutex_);
        if (written_) written_->block(stream);
    }

    std::shared_ptr<RwGroup> group_;
    Owned<RwPending> pending_;
    int64_t wait_limit_ = 0;
    std::atomic<bool> owes_copies_ = false, is_watched_ = false, is_finished_ = false;
    // Python is going, and no thread will finish it.
    std::atomic<bool> is_unattended_ = false;
    std::mutex mutex_;
    Promise outputs_future_, result_future_;
    // On a GPU, the end of what PyTorch itself writes to the outputs.
    std::optional<c10::Event> written_;
};

}  // namespace rankwise
