// The backend that PyTorch's ProcessGroup calls.
#pragma once

#include <ATen/record_function.h>

#include <array>
#include <set>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "backlog.hpp"
#include "handles.hpp"
#include "heap.hpp"
#include "membership.hpp"
#include "postponed.hpp"
#include "several.hpp"
#include "store.hpp"
#include "work.hpp"

namespace rankwise {

class Backend final : public c10d::Backend {
    using Handle = c10::intrusive_ptr<c10d::Work>;
    using Store = c10::intrusive_ptr<c10d::Store>;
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
        // Where its members meet if it is reconfigured.
        Store store;
        // Whether its ranks are the job's, as the default group's are.
        bool is_whole_job = false;
    };

    // Without a `group` it has no members yet.
    Backend(RwGroup* group, Description it)
        : c10d::Backend(it.rank, int(it.job_ranks.size())),
          name_(std::move(it.backend_name)),
          is_whole_job_(it.is_whole_job),
          handle_(new_handle(it.rank)),
          timeout_(it.timeout.count()),
          membership_(std::make_shared<Membership>(group, it.rank, std::move(it.job_ranks))),
          store_(std::move(it.store)) {
        pg_uid_ = std::move(it.group_name);
        init();
    }

    static c10::intrusive_ptr<Backend> join(Description it) {
        const RwStore store = raw(*it.store);
        RwGroup* group = nullptr;
        check(api->join(&store, it.rank, it.job_ranks.size(), it.job_ranks.data(), it.timeout.count(), &group));
        return c10::make_intrusive<Backend>(group, std::move(it));
    }

    // It shares this group's connections. Only the members call it.
    c10::intrusive_ptr<Backend> subgroup(const std::vector<uint64_t>& ranks, Description it) const {
        RwGroup* group = nullptr;
        check(api->subgroup(membership()->need(), ranks.data(), ranks.size(), it.timeout.count(), &group));
        return c10::make_intrusive<Backend>(group, std::move(it));
    }

    bool supportsSplitting() const override { return true; }

    c10::intrusive_ptr<c10d::Backend> split(const Store& store, const std::vector<int>& ranks,
                                            const c10::intrusive_ptr<Options>& options) override {
        const auto now = membership();
        const int place = int(std::ranges::find(ranks, now->rank) - ranks.begin());
        Description it{name_, options->group_name, place, {}, options->timeout, store};
        for (const int rank : ranks) {
            if (rank < 0 || rank >= now->size())
                raise(c10::str("rank ", rank, " is out of range for a group of ", now->size()));
            it.job_ranks.push_back(now->job_ranks[rank]);
        }
        if (it.rank == std::ssize(ranks)) return nullptr;
        return subgroup({ranks.begin(), ranks.end()}, std::move(it));
    }

    c10::intrusive_ptr<c10d::Backend> merge(const Store& store, const c10::intrusive_ptr<Options>& options,
                                            const int& rank, const int& size) override {
        return join({name_, options->group_name, rank, count_to(size), options->timeout, store, true});
    }

    bool supportsShrinking() const override { return true; }

    // Only those that stay call it. It needs neither the store nor a working group.
    c10::intrusive_ptr<c10d::Backend> shrink(const std::vector<int64_t>& excluded, int flags,
                                             const c10::intrusive_ptr<Options>& options) override {
        constexpr int SHRINK_ABORT = 1;
        const auto now = membership();
        const Milliseconds timeout = options ? options->timeout : Milliseconds(api->timeout(now->need()));
        Description it{name_, pg_uid_, 0, {}, timeout, store(), is_whole_job_};
        std::vector<uint64_t> ranks;
        for (int rank = 0; rank < now->size(); ++rank) {
            if (std::ranges::count(excluded, rank)) continue;
            if (rank == now->rank) it.rank = int(ranks.size());
            it.job_ranks.push_back(is_whole_job_ ? ranks.size() : now->job_ranks[rank]);
            ranks.push_back(rank);
        }
        if (ranks.size() + excluded.size() != size_t(now->size()))
            raise(c10::str("a group of ", now->size(), " cannot exclude the ranks ", at::IntArrayRef(excluded)));
        RwGroup* group = nullptr;
        check(api->shrink(now->need(), ranks.data(), ranks.size(), timeout.count(), is_whole_job_, &group));
        const auto shrunk = c10::make_intrusive<Backend>(group, std::move(it));
        // Only now, when no survivor can be in a blocking call any more.
        for (const auto& old : now->groups()) {
            if (flags & SHRINK_ABORT) api->abort(old.get(), bytes("shrink_group() was called with SHRINK_ABORT"));
            // Whoever shrinks a group need not be told that it has failed.
            api->has_failed(old.get());
        }
        return shrunk;
    }

    // Goes on in the group that Python has offered, or as a newcomer. Says whether that is another than before.
    bool follow(int rank, int size) {
        is_in_elastic_job = true;
        const auto old = membership();
        if (old->group) api->disown(old->group.get());
        Membership next(api->borrow(), rank, count_to(size), true);
        const bool is_same = old->group && next.group && api->are_same(old->group.get(), next.group.get());
        if (is_same) next.gpu_lane = old->gpu_lane;
        replace(std::move(next));
        // Its members are now for the group's owner to choose.
        drop_store();
        if (const auto lane = old->gpu_lane->group(); lane && !is_same)
            check(api->leave(lane.get(), bytes("its job has other members now")));
        return !is_same;
    }

    void hand_over(bool is_loan) const {
        Postponed::precede(membership()->group.get());
        if (const auto group = membership()->group) api->hand_over(group.get(), is_loan);
    }

    // Afterwards it has no members. Peers that wait for it in the old group get an error.
    void leave() {
        const auto old = membership();
        replace({nullptr, old->rank, old->job_ranks});
        for (const auto& group : old->groups()) check(api->leave(group.get(), bytes("it is being reconfigured")));
    }

    // Leaves its group, and forms another of all who call this with the same store.
    void regroup(c10d::Store& store, int rank, int size, int64_t patience) {
        leave();
        const RwStore raw_store = raw(store);
        RwGroup* group = nullptr;
        check(api->join_apart(&raw_store, rank, size, patience, timeout_, &group));
        replace({group, rank, count_to(size)});
    }

#ifdef C10D_BACKEND_HAS_RECONFIGURE
    bool supportsReconfigure() const override { return bool(store()); }

    c10d::ReconfigureHandle get_reconfigure_handle() const override { return handle_; }

    Handle reconfigure(const c10d::ReconfigureOptions& it) override {
        const Store shared = store();
        if (!shared) raise("reconfigure: the group has been destroyed, or is that of an elastic job");
        auto handles = std::visit([](const auto& all) { return std::vector(all.begin(), all.end()); }, it.handles);
        if (!std::holds_alternative<std::vector<std::string>>(it.handles)) std::ranges::sort(handles);
        const int rank = place_among(handles, handle_);
        if (!is_fresh(it.uuid)) raise(c10::str("reconfigure: the uuid ", it.uuid, " was already used"));
        const auto place = c10::make_intrusive<c10d::PrefixStore>(meeting_place(it.uuid, handles), shared);
        regroup(*place, rank, int(handles.size()), it.timeout ? std::max<int64_t>(it.timeout->count(), 1) : 0);
        return nothing_to_do(Type::UNKNOWN);
    }
#endif

    bool is_on_one_host() const {
        const auto group = membership()->group;
        return group && api->is_on_one_host(group.get());
    }

    // Memory that all ranks map.
    Tensor shared_bytes(int64_t count) const {
        Postponed::precede(membership()->group.get());
        void* data = nullptr;
        RwMemory* memory = nullptr;
        check(api->shared_memory(membership()->need(), count, &data, &memory));
        const Unobserved unobserved;
        return at::from_blob(data, {count}, [memory](void*) { api->release_memory(memory); }, at::kByte);
    }

    const std::string getBackendName() const override { return name_; }

    c10::intrusive_ptr<Options> getBackendOptions() override {
        const auto now = membership();
        const Milliseconds timeout(now->group ? api->timeout(now->group.get()) : timeout_.load());
        auto options = c10::make_intrusive<Options>(name_, timeout);
        options->group_name = pg_uid_;
        options->global_ranks_in_group = now->job_ranks;
        return options;
    }

    void setTimeout(Milliseconds timeout) override {
        timeout_ = std::max<int64_t>(timeout.count(), 1);
        for (const auto& group : membership()->groups()) check(api->set_timeout(group.get(), timeout_));
    }

    void setSequenceNumberForGroup() override {}

    uint64_t getSequenceNumberForGroup() override { return collectives_; }

    c10d::ErrorType getError() override {
        const auto has_failed = [](const auto& group) { return api->has_failed(group.get()); };
        const bool has_error = std::ranges::count_if(membership()->groups(), has_failed);
        return has_error ? c10d::ErrorType::COMM_ERROR : c10d::ErrorType::SUCCESS;
    }

    void shutdown() override {
        Postponed::precede(membership()->group.get());
        Heap::give_back();
        close(membership()->groups());
        drop_store();
    }

    // It may be reconfigured afterwards.
    void abort() override {
        const auto groups = membership()->groups();
        for (const auto& group : groups) api->abort(group.get(), bytes("abort() was called"));
        close(groups);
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

    // Once there are collectives on the GPU, it is one of them, so that it can't meet a saving thread's call.
    Handle barrier(const c10d::BarrierOptions& it) override {
        if (membership()->is_newcomer) return nothing_to_do(Type::BARRIER);
        const bool follows_gpu = bool(membership()->gpu_lane->group());
        if (follows_gpu) {
            // It ends the CPU's earlier operations all the same.
            Postponed::precede(membership()->group.get());
            if (const auto last = backlog_.last_on_cpu()) last->await_end();
        }
        return collective(Type::BARRIER, "barrier", it, {}, {}, [&](Plan& plan) {
            plan.follows_gpu = follows_gpu;
            plan.step({RW_BARRIER}, {}, {});
        });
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
        const bool may_wait = it.asyncOp && data.size() == 1 && it.reduceOp == ReduceOp::SUM &&
                              it.timeout.count() <= 0 && !is_coalescing_;
        const auto describe = [&](Plan& plan) {
            plan.is_postponed = may_wait && is_lazy(data[0]) && Postponed::suits(membership()->need(), data[0]);
            if (plan.is_postponed) return;
            all_reduce_several(plan, data, it.reduceOp);
            plan.is_postponed = may_wait && Postponed::may_follow(data[0]);
        };
        return collective(Type::ALLREDUCE, is_sparse ? "sparse_all_reduce" : "all_reduce", it, data, data, describe);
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
    // A call keeps what this gives, and so stays in one group whatever other threads do.
    std::shared_ptr<const Membership> membership() const {
        const std::lock_guard lock(membership_mutex_);
        return membership_;
    }

    std::shared_ptr<const Membership> replace(Membership with) {
        const auto next = std::make_shared<const Membership>(std::move(with));
        std::shared_ptr<const Membership> old;  // Releasing it may wait for peers, so it outlives the lock.
        const std::lock_guard lock(membership_mutex_);
        old = std::exchange(membership_, next);
        backlog_.clear();  // The old group's errors are none of the new one's.
        overwrite(rank_, next->rank);
        overwrite(size_, next->size());
        return next;
    }

    // Closes them all, and raises the first error.
    static void close(const std::vector<std::shared_ptr<RwGroup>>& groups) {
        Owned<RwError> first;
        for (const auto& group : groups) {
            if (Owned<RwError> error(api->close(group.get())); !first) first = std::move(error);
        }
        check(first.release());
    }

    Store store() const {
        const std::lock_guard lock(membership_mutex_);
        return store_;
    }

    void drop_store() {
        Store old;  // It may take the GIL as it goes, so it outlives the lock.
        const std::lock_guard lock(membership_mutex_);
        old.swap(store_);
    }

    bool is_fresh(int64_t uuid) {
        const std::lock_guard lock(membership_mutex_);
        return uuids_.insert(uuid).second;
    }

    Handle nothing_to_do(Type type) const {
        return c10::make_intrusive<Work>(rank_, type, nullptr, std::nullopt, Work::Operations(), collectives_);
    }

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
        const auto now = membership();
        now->need();
        const auto operation = std::make_shared<Operation>(now->rank, now->size(), std::move(outputs));
        const Plan& plan = operation->plan;
        const auto is_in_gpu_lane = [&] { return !is_message && (plan.stream || plan.follows_gpu); };
        const auto choose_group = [&] { return is_in_gpu_lane() ? now->gpu_lane->need(now->need()) : now->group; };
        operation->timeout = timeout;
        try {
            describe(operation->plan);
            operation->output_lists = plan.output_lists;
            if (plan.procedure && api->is_capturing(raw(plan.stream)))
                refuse("it cannot be captured in a CUDA graph");
            if (!is_message) backlog_.order(*operation, inputs);
        } catch (const std::exception& error) {
            Postponed::precede(is_message ? nullptr : now->need());
            if (!is_message) api->refuse(choose_group().get());
            if (dynamic_cast<const Refusal*>(&error)) raise(c10::str(title, ": ", error.what()));
            throw;
        }
        const auto group = choose_group();
        const bool reduces = type == Type::ALLREDUCE || type == Type::_REDUCE_SCATTER_BASE;
        if (reduces && inputs[0].is_cpu() && !inputs[0].is_sparse()) Heap::note_reduction(inputs[0].nbytes());
        const bool is_profiled = at::hasCallbacks();
        const Handle work = c10::make_intrusive<Work>(
            now->rank, type, is_profiled ? c10::str(name_, ":", title).c_str() : nullptr,
            is_profiled ? std::optional(inputs.vec()) : std::nullopt, Work::Operations{operation}, collectives_);
        const auto earlier = is_async || !is_in_gpu_lane() ? Backlog::Operations() : backlog_.unsettled();
        const bool is_gpu_collective = plan.stream && !is_message;
        if (is_gpu_collective) {
            launch_on_gpu(group.get(), *now->gpu_lane, *operation, is_async);
        } else {
            launch(group, *operation, is_async, is_message);
        }
        // After a blocking call, the outputs of all earlier ones are written.
        for (const auto& it : earlier) it->catch_up();
        if (is_gpu_collective && !operation->is_settled()) backlog_.add(operation);
        if (is_async && !is_message && !is_in_gpu_lane()) backlog_.note_on_cpu(operation);
        if (is_profiled) operation->finish_unasked();
        if (is_coalescing_) {
            const std::lock_guard lock(mutex_);
            if (batch_) batch_->push_back(operation);
        }
        return work;
    }

    static void launch(const std::shared_ptr<RwGroup>& group, Operation& operation, bool is_async, bool is_message) {
        const Plan& plan = operation.plan;
        if (plan.is_postponed) return Postponed::add(group, operation.shared_from_this());
        Postponed::precede(is_message ? nullptr : group.get());
        if (is_message) return operation.start(group.get(), Operation::Way::message);
        // A tensor may be read only after the operations that were started on it.
        if (!is_async && plan.before.empty() && !plan.procedure) return operation.run(group.get());
        operation.start_as_task(group);
        if (!is_async) operation.wait(0);
    }

    static void launch_on_gpu(const RwGroup* group, GpuLane& lane, Operation& operation, bool is_async) {
        using Way = Operation::Way;
        const Plan& plan = operation.plan;
        const bool has_nccl = api->uses_nccl(group) && !is_in_elastic_job;
        // A blocking call that NCCL may carry blocks only its stream.
        if (plan.procedure || (!is_async && (operation.timeout > 0 || !has_nccl))) return operation.run(group);
        if (!is_async) {
            operation.start(group, Way::in_stream);
            return operation.wait(0);
        }
        if (api->is_capturing(raw(plan.stream))) return operation.capture(group, lane.branch(plan.stream->device()));
        operation.start(group, has_nccl ? Way::beside_stream : Way::staged);
    }

    // DDP's logger casts any backend that is registered as Gloo's to Gloo's class, and reads `options_->threads`.
    // This first member covers that pointer, wherever a version has it, and leads to zeros.
    struct GlooMembers {
        static constexpr int64_t OPTIONS[128] = {};
        std::array<const void*, 32> pointers;
        GlooMembers() { pointers.fill(OPTIONS); }
    } gloo_members_;
    const std::string name_;
    const bool is_whole_job_;
    const std::string handle_;
    // In milliseconds, as PyTorch has asked for it. A new group gets it too.
    std::atomic<int64_t> timeout_;
    // It guards the next three.
    mutable std::mutex membership_mutex_;
    std::shared_ptr<const Membership> membership_;
    Store store_;
    // Those that it has been reconfigured with.
    std::set<int64_t> uuids_;
    std::atomic<uint64_t> collectives_ = 0;
    std::atomic<bool> is_coalescing_ = false;
    Backlog backlog_;
    std::mutex mutex_;
    // Inside a coalescing block, the operations so far.
    std::optional<Work::Operations> batch_;
};

}  // namespace rankwise
