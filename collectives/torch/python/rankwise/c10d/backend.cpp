// The operators through which Python reaches the backend.
//
// An operator can take a ProcessGroup, but no store or backend, so those travel inside one.

#include "backend.hpp"

#include <torch/library.h>

#include <span>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "allocator.hpp"
#include "lazy.hpp"

namespace rankwise {
namespace {

using Carrier = c10::intrusive_ptr<c10d::ProcessGroup>;

Backend* ours(c10d::ProcessGroup& group, c10::DeviceType device) {
    const auto has_type = [&](const c10::Device& it) { return it.type() == device; };
    if (std::ranges::none_of(group.getDeviceTypes(), has_type)) return nullptr;
    return dynamic_cast<Backend*>(group.getBackend(device).get());
}

// PyTorch hands a backend a copy of a lazily negated or conjugated view, so a result in it is lost.
// This passes such views on to our backend, and treats other backends as before.
void pass_lazy_views(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    const auto arguments = std::span(*stack).last(op.schema().arguments().size());
    const auto device = keys.has_backend(c10::BackendComponent::CUDABit) ? at::kCUDA : at::kCPU;
    const auto is_ours = [&](const c10::IValue& it) {
        return it.isCustomClass() && it.type() == c10::getCustomClassType<Carrier>() &&
               ours(*it.toCustomClass<c10d::ProcessGroup>(), device);
    };
    if (std::ranges::none_of(arguments, is_ours)) {
        const auto resolve = [](const Tensor& it) { return it.resolve_conj().resolve_neg(); };
        for (c10::IValue& it : arguments) {
            if (it.isTensor()) it = resolve(it.toTensor());
            if (it.isTensorList()) it = c10::fmap(it.toTensorVector(), resolve);
        }
    }
    op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, keys.highestPriorityTypeId()),
                       stack);
}

Tensor mark_real_view(c10::DispatchKeySet keys, const Tensor& complex) {
    const c10::DispatchKeySet below(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
    const Tensor real = at::_ops::view_as_real::redispatch(keys & below, complex);
    return real.layout() == at::kStrided && (real.is_cpu() || real.is_cuda()) ? mark_as_complex(real) : real;
}

void on_lazy_tensors(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    LazyKernel::call(op, keys, stack, [](const c10::IValue& it) {
        return bool(ours(*it.toCustomClass<c10d::ProcessGroup>(), at::kCPU));
    });
}

// False if another library has taken the key.
bool claim_lazy_key() {
    static const bool is_ours = !c10::Dispatcher::singleton().hasBackendFallbackForDispatchKey(LAZY) && [] {
        auto* for_ever = new torch::Library(torch::Library::IMPL, "_", LAZY, __FILE__, __LINE__);
        for_ever->fallback(torch::CppFunction::makeFromBoxedFunction<&on_lazy_tensors>());
        return true;
    }();
    return is_ours;
}

void bind_api(int64_t address) {
    api = reinterpret_cast<const RwApi*>(address);
    TORCH_CHECK(api->size == sizeof(RwApi), "the two halves of rankwise are from different builds");
    for (const c10::DispatchKey key : {c10::DispatchKey::Conjugate, c10::DispatchKey::Negative}) {
        auto* for_ever = new torch::Library(torch::Library::IMPL, "c10d", key, __FILE__, __LINE__);
        for (const c10::OperatorName& op : c10::Dispatcher::singleton().getAllOpNames()) {
            if (op.getNamespace() != "c10d" || !op.overload_name.empty()) continue;
            for_ever->impl(op.name.c_str(), torch::CppFunction::makeFromBoxedFunction<&pass_lazy_views>());
        }
    }
    // Every call passes this key, whatever the mode.
    auto* for_ever =
        new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::BackendSelect, __FILE__, __LINE__);
    for_ever->impl("view_as_real", TORCH_FN(mark_real_view));
}

Backend* ours(const std::optional<Carrier>& carrier) { return carrier ? ours(**carrier, at::kCPU) : nullptr; }

// Gives `carrier`, which has a store and a rank, a backend. `world` may carry the default group's.
void form_backend(const Carrier& carrier, const std::optional<Carrier>& world, std::string backend_name,
                  std::string group_name, std::vector<int64_t> job_ranks, int64_t timeout, bool is_whole_job,
                  bool has_members) {
    const std::vector<uint64_t> ranks(job_ranks.begin(), job_ranks.end());
    Backend::Description it{
        std::move(backend_name), std::move(group_name), carrier->getRank(), ranks, std::chrono::milliseconds(timeout),
        carrier->getStore(),     is_whole_job};
    const Backend* parent = ours(world);
    const auto backend = !has_members ? c10::make_intrusive<Backend>(nullptr, std::move(it))
                         : parent     ? parent->subgroup(ranks, std::move(it))
                                      : Backend::join(std::move(it));
    carrier->setBackend(at::kCPU, c10d::ProcessGroup::BackendType::CUSTOM, backend);
}

Backend& backend_of(const Carrier& group) {
    for (const c10::Device device : group->getDeviceTypes()) {
        if (Backend* backend = ours(*group, device.type())) return *backend;
    }
    raise("the group is another backend's");
}

// Before 2.14 a group doesn't ask its backend for these.
struct RankAndSize : c10d::ProcessGroup {
    static void set(c10d::ProcessGroup& group, int rank, int size) {
        overwrite(group.*&RankAndSize::rank_, rank);
        overwrite(group.*&RankAndSize::size_, size);
    }
};

bool follow(const Carrier& group, int64_t rank, int64_t size) {
    const bool is_another = backend_of(group).follow(int(rank), int(size));
    RankAndSize::set(*group, int(rank), int(size));
    return is_another;
}

void hand_over(const Carrier& group, bool is_loan) { backend_of(group).hand_over(is_loan); }

// Forms a group of all who have this one's store.
void regroup(const Carrier& group) {
    backend_of(group).regroup(*group->getStore(), group->getRank(), group->getSize(), 0);
}

void leave(const Carrier& group) { backend_of(group).leave(); }

bool has_failed(const Carrier& group) { return backend_of(group).getError() != c10d::ErrorType::SUCCESS; }

Tensor shared_bytes(const std::optional<Carrier>& carrier, int64_t count) {
    const Backend* backend = ours(carrier);
    if (!backend) raise("rankwise.empty needs a rankwise group");
    return backend->shared_bytes(count);
}

// In milliseconds, or nothing if the backend is another's.
std::optional<int64_t> timeout_of(const Carrier& carrier) {
    Backend* backend = ours(*carrier, at::kCPU);
    return backend ? std::optional(backend->getBackendOptions()->timeout.count()) : std::nullopt;
}

void set_in_ddp_hook(bool is_inside) { is_in_ddp_hook = is_inside; }

// For the sums that don't pass through a backend.
void note_reduction(int64_t bytes) { Heap::note_reduction(size_t(bytes)); }

// Between hosts a sum is worth overlapping with the backward pass.
bool suits_lazy_buckets(const Carrier& carrier) {
    const Backend* backend = ours(*carrier, at::kCPU);
    return backend && backend->is_on_one_host() && claim_lazy_key();
}

// Until it is called with 0, the flat tensors that this thread makes are the buckets of `model`.
void adopt_buckets(int64_t model) {
    model_being_bucketed = model;
    c10::impl::tls_set_dispatch_key_included(LAZY, model != 0);
}

void watch_parameters(Tensors parameters) { std::ranges::for_each(parameters, Arrival::watch); }

// Code that reaches for the memory of these tensors, which have none, gets `message` as an error.
void refuse_access(Tensors tensors, std::string message) {
    for (const Tensor& it : tensors)
        it.storage().unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(message);
}

void retire_buckets(int64_t model) {
    Postponed::start_all();
    const BucketLock lock;
    Bucket::retire(model);
}

}  // namespace

TORCH_LIBRARY(rankwise, library) {
    library.def("bind_api", bind_api);
    library.def("form_backend", form_backend);
    library.def("offer_blocks", BlockAllocator::offer);
    library.def("withdraw_blocks", BlockAllocator::withdraw);
    library.def("refuse_access", refuse_access);
    library.def("follow", follow);
    library.def("hand_over", hand_over);
    library.def("regroup", regroup);
    library.def("leave", leave);
    library.def("has_failed", has_failed);
    library.def("shared_bytes", shared_bytes);
    library.def("timeout_of", timeout_of);
    library.def("set_in_ddp_hook", set_in_ddp_hook);
    library.def("note_reduction", note_reduction);
    library.def("suits_lazy_buckets", suits_lazy_buckets);
    library.def("adopt_buckets", adopt_buckets);
    library.def("watch_parameters", watch_parameters);
    library.def("retire_buckets", retire_buckets);
    library.def("raise_interruption() -> ()");
}

}  // namespace rankwise
