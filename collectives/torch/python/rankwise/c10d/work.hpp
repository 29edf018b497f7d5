// PyTorch's handle of an operation, or of those in a coalescing block.
#pragma once

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>

#include "operation.hpp"

namespace rankwise {

// Whether this thread is in a communication hook of DDP's that is written in Python.
inline thread_local bool is_in_ddp_hook = false;

class Work final : public c10d::Work {
public:
    using Operations = c10::SmallVector<std::shared_ptr<Operation>, 1>;

    // `title`, which may be null, starts an event in the profiler.
    Work(int rank, c10d::OpType type, const char* title, const std::optional<Tensors>& inputs, Operations operations,
         uint64_t sequence)
        : c10d::Work(rank, type, title, inputs), operations_(std::move(operations)), sequence_(sequence) {
        if (recordFunctionEndCallback_) operations_[0]->end_event = std::exchange(recordFunctionEndCallback_, nullptr);
    }

    ~Work() override {
        for (const auto& it : operations_) it->abandon();
    }

    bool isCompleted() override {
        return std::all_of(operations_.begin(), operations_.end(), [](const auto& it) { return it->is_completed(); });
    }

    bool isSuccess() const override { return !exception(); }

    std::exception_ptr exception() const override {
        for (const auto& it : operations_) {
            if (const std::exception_ptr failure = it->exception()) return failure;
        }
        return nullptr;
    }

    int sourceRank() const override {
        const int64_t source = operations_.size() == 1 ? operations_[0]->source() : -1;
        if (source < 0) raise("only a receive that has succeeded has a source rank");
        return int(source);
    }

    Tensors result() override {
        const auto has_result = [](const auto& it) { return it->has_been_waited_for() || it->is_completed(); };
        if (!std::ranges::all_of(operations_, has_result)) raise("the operation has no result yet: wait for it first");
        wait(kNoTimeout);
        Tensors all;
        for (const auto& it : operations_) all.insert(all.end(), it->outputs.begin(), it->outputs.end());
        return all;
    }

    bool wait(std::chrono::milliseconds timeout) override {
        for (const auto& it : operations_) it->wait(timeout.count());
        c10d::Work::synchronize();
        return true;
    }

    void synchronize() override { wait(kNoTimeout); }

    Future getFuture() override {
        if (operations_.size() != 1) return gather(&Operation::outputs_future, c10::ListType::ofTensors());
        const Future future = operations_[0]->outputs_future();
        if (!operations_[0]->is_postponed() && is_for_ddp()) wait_before_ddp(operations_[0]);
        return future;
    }

    Future getFutureResult() override {
        return operations_.size() == 1 ? operations_[0]->result_future()
                                       : gather(&Operation::result_future, c10::AnyEnumType::get());
    }

    // A virtual method from PyTorch 2.16.
    bool hasFutureResult() const { return true; }

    uint64_t getSequencenumber() const override { return sequence_; }

private:
    // All outputs, or the worst result.
    Future gather(Future (Operation::*future_of)(), const c10::TypePtr& type) const {
        c10::List<Future> futures(c10::FutureType::create(type));
        std::vector<c10::Device> devices;
        for (const auto& it : operations_) {
            const Future future = ((*it).*future_of)();
            futures.push_back(future);
            devices.insert(devices.end(), future->devices().begin(), future->devices().end());
        }
        // What `collectAll` gives knows of no device, so its successors would order no streams.
        const auto ended = c10::make_intrusive<c10::ivalue::Future>(c10::NoneType::get(), std::move(devices));
        c10::collectAll(futures)->addCallback([ended](c10::ivalue::Future& all) {
            all.hasError() ? ended->setError(all.exception_ptr()) : ended->markCompleted();
        });
        const auto combine = [futures, type](c10::ivalue::Future& all) {
            all.waitAndThrow();
            Tensors outputs;
            int64_t worst = 0;
            for (const Future future : futures) {
                future->wait();
                const c10::IValue value = future->value();
                if (value.isInt()) worst = std::max(worst, value.toInt());
                if (value.isTensorList()) std::ranges::copy(value.toTensorVector(), std::back_inserter(outputs));
                if (!value.isList() || value.isTensorList()) continue;
                for (const c10::IValue& list : value.toListRef())
                    std::ranges::copy(list.toTensorVector(), std::back_inserter(outputs));
            }
            return type->kind() == c10::ListType::Kind ? c10::IValue(outputs) : c10::IValue(worst);
        };
        return ended->then(combine, type);
    }

    // Whether DDP will wait for the future when this backward pass ends. Anyone else's may outlive the pass.
    // Python has never seen a tensor that comes from DDP's own hooks.
    bool is_for_ddp() const {
        const Tensors& data = operations_[0]->outputs;
        return opType_ == c10d::OpType::ALLREDUCE && torch::autograd::get_current_graph_task_id() != -1 &&
               (is_in_ddp_hook || !is_known_to_python(data[0]));
    }

    // DDP's own wait would be deaf to Ctrl-C, and behind a hook it would lose an error's type.
    static void wait_before_ddp(const std::shared_ptr<Operation>& operation) {
        // With no node this is one of the pass's final callbacks, where DDP is about to wait.
        if (!torch::autograd::get_current_node()) return operation->wait(0);
        torch::autograd::Engine::get_default_engine().queue_callback([operation] { operation->wait(0); });
    }

    const Operations operations_;
    const uint64_t sequence_;
};

}  // namespace rankwise
