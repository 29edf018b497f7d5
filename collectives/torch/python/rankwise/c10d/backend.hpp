// The backend that PyTorch's ProcessGroup calls.
#pragma once

#include <ATen/record_function.h>

#include <array>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "backlog.hpp"
#include "several.hpp"
#include "store.hpp"
#include "work.hpp"

namespace rankwise {

class Backend final : public c10d::Backend {
    using Handle = c10::intrusive_ptr<c10d::Work>;
    using Type = c10d::OpType;
    using Milliseconds = std::chrono::milliseconds;

public:
    // What a new group is, beside its members' connections.
    struct Description {
        std::string backend_name, group_name;
        int rank;
        // Who its ranks are in the job.
        std::vector<uint64_t> job_ranks;
        Milliseconds timeout;
    };

    Backend(RwGroup* group, Description it)
        : c10d::Backend(it.rank, int(it.job_ranks.size())),
          group_(group, Release()),
          name_(std::move(it.backend_name)),
          job_ranks_(std::move(it.job_ranks)) {
        pg_uid_ = std::move(it.group_name);
        init();
    }

    static c10::intrusive_ptr<Backend> join(c10d::Store& store, Description it) {
        const RwStore raw_store = raw(store);
        RwGroup* group = nullptr;
        check(api->join(&raw_store, it.rank, it.job_ranks.size(), it.job_ranks.data(), it.timeout.count(), &group));
        return c10::make_intrusive<Backend>(group, std::move(it));
    }

    // It shares this group's connections. Only the members call it.
    c10::intrusive_ptr<Backend> subgroup(const std::vector<uint64_t>& ranks, Description it) const {
        RwGroup* group = nullptr;
        check(api->subgroup(group_.get(), ranks.data(), ranks.size(), it.timeout.count(), &group));
        return c10::make_intrusive<Backend>(group, std::move(it));
    }

    bool supportsSplitting() const override { return true; }

    c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store>&, const std::vector<int>& ranks,
                                            const c10::intrusive_ptr<Options>& options) override {
        Description it{
            name_, options->group_name, int(std::ranges::find(ranks, rank_) - ranks.begin()), {}, options->timeout};
        for (const int rank : ranks) {
            if (rank < 0 || rank >= size_) raise(c10::str("rank ", rank, " is out of range for a group of ", size_));
            it.job_ranks.push_back(job_ranks_[rank]);
        }
        if (it.rank == std::ssize(ranks)) return nullptr;
        return subgroup({ranks.begin(), ranks.end()}, std::move(it));
    }

    c10::intrusive_ptr<c10d::Backend> merge(const c10::intrusive_ptr<c10d::Store>& store,
                                            const c10::intrusive_ptr<Options>& options, const int& rank,
                                            const int& size) override {
        Description it{name_, options->group_name, rank, std::vector<uint64_t>(size), options->timeout};
        std::iota(it.job_ranks.begin(), it.job_ranks.end(), 0);
        return join(*store, std::move(it));
    }

    // Memory that all ranks map.
    Tensor shared_bytes(int64_t count) const {
        void* data = nullptr;
        RwMemory* memory = nullptr;
        check(api->shared_memory(group_.get(), count, &data, &memory));
        const Unobserved unobserved;
        return at::from_blob(data, {count}, [memory](void*) { api->release_memory(memory); }, at::kByte);
    }

    const std::string getBackendName() const override { return name_; }

    c10::intrusive_ptr<Options> getBackendOptions() override {
        auto options = c10::make_intrusive<Options>(name_, Milliseconds(api->timeout(group_.get())));
        options->group_name = pg_uid_;
        options->global_ranks_in_group = job_ranks_;
        return options;
    }

    void setTimeout(Milliseconds timeout) override {
        check(api->set_timeout(group_.get(), std::max<int64_t>(timeout.count(), 1)));
    }

    void setSequenceNumberForGroup() override {}

    uint64_t getSequenceNumberForGroup() override { return collectives_; }

    c10d::ErrorType getError() override {
        return api->has_failed(group_.get()) ? c10d::ErrorType::COMM_ERROR : c10d::ErrorType::SUCCESS;
    }

    void shutdown() override { check(api->close(group_.get())); }

    void abort() override {
        api->abort(group_.get(), bytes("abort() was called"));
        shutdown();
    }

    void startCoalescing() override {
        const std::lock_guard lock(mutex_);
        batch_.emplace();
        is_coalescing_ = true;
    }

    Handle endCoalescing() override {
        const std::lock_guard lock(mutex_);
        is_coalescing_ = false;
        Work::Operations batch = std::exchange(batch_, std::nullopt).value_or(Work::Operations());
        return c10::make_intrusive<Work>(rank_, Type::COALESCED, nullptr, std::nullopt, std::move(batch), collectives_);
    }

    Handle barrier(const c10d::BarrierOptions& it) override {
        return collective(Type::BARRIER, "barrier", it, {}, {}, [](Plan& plan) { plan.step({RW_BARRIER}, {}, {}); });
    }

    // Any barrier tells every rank of all that are missing, so this only sets a limit.
    void monitoredBarrier(const c10d::BarrierOptions& given, bool) override {
        c10d::BarrierOptions it = given;
        it.asyncOp = false;
        if (it.timeout.count() == 0) it.timeout = Milliseconds(1);
        barrier(it);
    }

    Handle broadcast(Tensors& data, const c10d::BroadcastOptions& it) override {
        return collective(Type::BROADCAST, "broadcast", it, data, data,
                          [&](Plan& plan) { broadcast_several(plan, data, it.rootRank, it.rootTensor); });
    }

    Handle allreduce(Tensors& data, const c10d::AllreduceOptions& it) override {
        const bool is_sparse = !data.empty() && data[0].is_sparse();
        return collective(Type::ALLREDUCE, is_sparse ? "sparse_all_reduce" : "all_reduce", it, data, data,
                          [&](Plan& plan) { all_reduce_several(plan, data, it.reduceOp); });
    }

    Handle allreduce_sparse(Tensors& data, const c10d::AllreduceOptions& it) override { return allreduce(data, it); }

    Handle allreduce_coalesced(Tensors& data, const c10d::AllreduceCoalescedOptions& it) override {
        return collective(Type::ALLREDUCE_COALESCED, "all_reduce", it, data, data,
                          [&](Plan& plan) { all_reduce_coalesced(plan, data, it.reduceOp); });
    }

    Handle reduce(Tensors& data, const c10d::ReduceOptions& it) override {
        return collective(Type::REDUCE, "reduce", it, data, data,
                          [&](Plan& plan) { rankwise::reduce(plan, one(data), it.reduceOp, it.rootRank); });
    }

    Handle allgather(std::vector<Tensors>& outputs, Tensors& inputs, const c10d::AllgatherOptions& it) override {
        return collective(Type::ALLGATHER, "all_gather", it, inputs, flatten(outputs),
                          [&](Plan& plan) { all_gather_several(plan, outputs, inputs); });
    }

    Handle allgather_coalesced(std::vector<Tensors>& outputs, Tensors& inputs,
                               const c10d::AllgatherOptions& it) override {
        return collective(Type::ALLGATHER_COALESCED, "all_gather", it, inputs, flatten(outputs),
                          [&](Plan& plan) { all_gather_rows(plan, outputs, inputs); });
    }

    Handle gather(std::vector<Tensors>& outputs, Tensors& inputs, const c10d::GatherOptions& it) override {
        return collective(Type::GATHER, "gather", it, inputs, flatten(outputs), [&](Plan& plan) {
            rooted(plan, RW_GATHER, one(inputs), it.rootRank,
                   [&] { return rankwise::join(plan, one(outputs), true, inputs[0], true); });
        });
    }

    Handle scatter(Tensors& outputs, std::vector<Tensors>& inputs, const c10d::ScatterOptions& it) override {
        return collective(Type::SCATTER, "scatter", it, flatten(inputs), outputs, [&](Plan& plan) {
            rooted(plan, RW_SCATTER, one(outputs), it.rootRank,
                   [&] { return rankwise::join(plan, one(inputs), false, outputs[0], true); });
        });
    }

    Handle reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                          const c10d::ReduceScatterOptions& it) override {
        return collective(Type::REDUCE_SCATTER, "reduce_scatter", it, flatten(inputs), outputs, [&](Plan& plan) {
            const Tensor whole = rankwise::join(plan, one(inputs), false, one(outputs), false);
            rankwise::reduce_scatter(plan, outputs[0], whole, it.reduceOp, uneven(inputs[0]));
        });
    }

    Handle alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& it) override {
        return collective(Type::ALLTOALL, "all_to_all", it, inputs, outputs,
                          [&](Plan& plan) { all_to_all(plan, outputs, inputs); });
    }

    Handle send(Tensors& data, int to, int tag) override {
        return call(Type::SEND, "send", true, 0, data, data,
                    [&](Plan& plan) { rankwise::send(plan, one(data), to, tag); });
    }

    Handle recv(Tensors& data, int source, int tag) override {
        return call(Type::RECV, "recv", true, 0, data, data,
                    [&](Plan& plan) { rankwise::recv(plan, one(data), source, tag); });
    }

    Handle recvAnysource(Tensors& data, int tag) override {
        return call(Type::RECVANYSOURCE, "recvAnySource", true, 0, data, data,
                    [&](Plan& plan) { rankwise::recv(plan, one(data), {}, tag); });
    }

    // PyTorch has renamed the rest, or added them. Each version overrides the names that it has.

    Handle all_gather_single(Tensor& output, Tensor& input, const c10d::AllgatherOptions& it) {
        return collective(Type::_ALLGATHER_BASE, "all_gather", it, input, {output},
                          [&](Plan& plan) { all_gather(plan, output, input); });
    }

    Handle all_gather_single_coalesced(Tensors& outputs, Tensors& inputs, const c10d::AllgatherOptions& it) {
        return collective(Type::ALLGATHER_COALESCED, "all_gather", it, inputs, outputs,
                          [&](Plan& plan) { all_gather_coalesced(plan, outputs, inputs); });
    }

    Handle gather_single(Tensor& output, Tensor& input, const c10d::GatherOptions& it) {
        return collective(Type::GATHER, "gather", it, input, {output},
                          [&](Plan& plan) { rooted(plan, RW_GATHER, input, it.rootRank, [&] { return output; }); });
    }

    Handle reduce_scatter_single(Tensor& output, Tensor& input, const c10d::ReduceScatterOptions& it) {
        return collective(Type::_REDUCE_SCATTER_BASE, "reduce_scatter", it, input, {output},
                          [&](Plan& plan) { rankwise::reduce_scatter(plan, output, input, it.reduceOp); });
    }

    Handle reduce_scatter_single_coalesced(Tensors& outputs, Tensors& inputs, const c10d::ReduceScatterOptions& it) {
        return collective(Type::REDUCE_SCATTER, "reduce_scatter", it, inputs, outputs,
                          [&](Plan& plan) { reduce_scatter_coalesced(plan, outputs, inputs, it.reduceOp); });
    }

    Handle all_to_all_single(Tensor& output, Tensor& input, std::vector<int64_t>& received, std::vector<int64_t>& sent,
                             const c10d::AllToAllOptions& it) {
        return collective(Type::ALLTOALL_BASE, "all_to_all", it, input, {output},
                          [&](Plan& plan) { all_to_all(plan, output, input, received, sent); });
    }

    Handle _allgather_base(Tensor& output, Tensor& input, const c10d::AllgatherOptions& it) {
        return all_gather_single(output, input, it);
    }

    Handle allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs, const c10d::AllgatherOptions& it) {
        return all_gather_single_coalesced(outputs, inputs, it);
    }

    Handle gather_into_tensor(Tensor& output, Tensor& input, const c10d::GatherOptions& it) {
        return gather_single(output, input, it);
    }

    Handle _reduce_scatter_base(Tensor& output, Tensor& input, const c10d::ReduceScatterOptions& it) {
        return reduce_scatter_single(output, input, it);
    }

    Handle reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs, const c10d::ReduceScatterOptions& it) {
        return reduce_scatter_single_coalesced(outputs, inputs, it);
    }

    Handle alltoall_base(Tensor& output, Tensor& input, std::vector<int64_t>& received, std::vector<int64_t>& sent,
                         const c10d::AllToAllOptions& it) {
        return all_to_all_single(output, input, received, sent, it);
    }

private:
    template <typename T>
    static const T& one(const std::vector<T>& items) {
        if (items.size() != 1) refuse("it takes one tensor or list, but ", items.size(), " were given");
        return items[0];
    }

    static Tensors flatten(const std::vector<Tensors>& lists) {
        Tensors all;
        for (const Tensors& list : lists) all.insert(all.end(), list.begin(), list.end());
        return all;
    }

    template <typename CallOptions>
    Handle collective(Type type, const char* title, const CallOptions& it, at::TensorList inputs, Tensors outputs,
                      c10::function_ref<void(Plan&)> describe) {
        ++collectives_;
        return call(type, title, it.asyncOp, it.timeout.count(), inputs, std::move(outputs), describe);
    }

    // `inputs` are for the profiler, and `outputs` are the future's value.
    Handle call(Type type, const char* title, bool is_async, int64_t timeout, at::TensorList inputs, Tensors outputs,
                c10::function_ref<void(Plan&)> describe) {
        const bool is_message = type == Type::SEND || type == Type::RECV || type == Type::RECVANYSOURCE;
        const auto operation = std::make_shared<Operation>(rank_, size_, std::move(outputs));
        operation->timeout = timeout;
        try {
            describe(operation->plan);
            operation->output_lists = operation->plan.output_lists;
            if (!is_message) backlog_.order(*operation, inputs);
        } catch (const std::exception& error) {
            if (!is_message) api->refuse(group_.get());
            if (dynamic_cast<const Refusal*>(&error)) raise(c10::str(title, ": ", error.what()));
            throw;
        }
        const bool is_profiled = at::hasCallbacks();
        const Handle work = c10::make_intrusive<Work>(
            rank_, type, is_profiled ? c10::str(name_, ":", title).c_str() : nullptr,
            is_profiled ? std::optional(inputs.vec()) : std::nullopt, Work::Operations{operation}, collectives_);
        const auto earlier = is_async ? Backlog::Operations() : backlog_.unsettled();
        const bool is_gpu_collective = operation->plan.stream && !is_message;
        launch(*operation, is_async, is_message);
        // After a blocking call, the outputs of all earlier ones are written.
        for (const auto& it : earlier) it->catch_up();
        if (is_gpu_collective && !operation->is_settled()) backlog_.add(operation);
        if (is_profiled) operation->finish_unasked();
        if (is_coalescing_) {
            const std::lock_guard lock(mutex_);
            if (batch_) batch_->push_back(operation);
        }
        return work;
    }

    void launch(Operation& operation, bool is_async, bool is_message) {
        const Plan& plan = operation.plan;
        if (is_message) return operation.start(group_.get());
        if (!plan.stream) {
            // A tensor may be read only after the operations that were started on it.
            if (!is_async && plan.before.empty() && !plan.procedure) return operation.run(group_.get());
            operation.start_as_task(group_);
            if (!is_async) operation.wait(0);
            return;
        }
        // A blocking call that NCCL may carry blocks only its stream.
        const bool needs_host =
            plan.procedure || (!is_async && (operation.timeout > 0 || !api->uses_nccl(group_.get())));
        if (needs_host) return operation.run(group_.get());
        operation.start(group_.get());
        if (!is_async) operation.wait(0);
    }

    // DDP's logger casts any backend that is registered as Gloo's to Gloo's class, and reads `options_->threads`.
    // This first member covers that pointer, wherever a version has it, and leads to zeros.
    struct GlooMembers {
        static constexpr int64_t OPTIONS[128] = {};
        std::array<const void*, 32> pointers;
        GlooMembers() { pointers.fill(OPTIONS); }
    } gloo_members_;
    const std::shared_ptr<RwGroup> group_;
    const std::string name_;
    const std::vector<uint64_t> job_ranks_;
    std::atomic<uint64_t> collectives_ = 0;
    std::atomic<bool> is_coalescing_ = false;
    Backlog backlog_;
    std::mutex mutex_;
    // Inside a coalescing block, the operations so far.
    std::optional<Work::Operations> batch_;
};

}  // namespace rankwise
