// Gives a PyTorch that was built for the CPU "cuda" tensors, which lie in the model's memory.
//
// An operator runs its CPU kernel on the current stream's thread, so a missing wait gives a wrong
// result, and a use of freed memory ends the process. `sitecustomize.py` loads this.

#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>
#include <unistd.h>

#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "device.h"

namespace on_model {
namespace {

using at::Tensor;
using c10::IValue;
using c10::OperatorHandle;
using torch::jit::Stack;

Allocator& allocator = *new Allocator;

// Gives an argument as a kernel sees it. Like a kernel it keeps no device memory alive.
std::function<IValue()> for_kernel(const char* kernel, const IValue& argument) {
    if (argument.isList()) {
        const auto each = [&](const IValue& it) { return for_kernel(kernel, it); };
        return [type = argument.toList().elementType(), items = c10::fmap(argument.toListRef(), each)] {
            c10::impl::GenericList list(type);
            for (const auto& item : items) list.push_back(item());
            return list;
        };
    }
    if (!argument.isTensor() || !argument.toTensor().is_cuda()) return [argument] { return argument; };
    const Tensor& it = argument.toTensor();
    const size_t bytes = at::detail::computeStorageNbytes(it.sizes(), it.strides(), it.itemsize());
    return [kernel, address = it.const_data_ptr(), bytes, sizes = it.sizes().vec(), strides = it.strides().vec(),
            dtype = it.scalar_type(), is_conj = it.is_conj(), is_neg = it.is_neg()]() -> IValue {
        if (bytes == 0) return Tensor(at::detail::empty_cpu(sizes, dtype));
        const Tensor alias = at::from_blob(model::reach_or_die(address, bytes, kernel), sizes, strides, dtype);
        alias._set_conj(is_conj);
        alias._set_neg(is_neg);
        return alias;
    };
}

bool is_written(const c10::Argument& it) { return it.alias_info() && it.alias_info()->isWrite(); }

// It returns the arguments that it writes, or else new values, for which the host waits.
void launch(const OperatorHandle& op, Stack* stack) {
    const auto &parameters = op.schema().arguments(), &returns = op.schema().returns();
    const Stack arguments = torch::jit::pop(*stack, parameters.size());
    std::optional<Device> device;
    std::vector<size_t> written;
    bool needs_host = !std::all_of(returns.begin(), returns.end(), is_written);
    for (size_t index = 0; index < arguments.size(); index++) {
        if (is_written(parameters[index])) written.push_back(index);
        arguments[index].visit([&](const IValue& item) {
            if (!item.isTensor() || !item.toTensor().defined()) return false;
            const Tensor& it = item.toTensor();
            TORCH_CHECK(!it.is_cuda() || device.value_or(it.device()) == it.device(), op.operator_name(),
                        " mixes GPUs");
            TORCH_CHECK(it.is_cuda() || it.dim() == 0 || op.schema().name() == "aten::copy_", op.operator_name(),
                        " mixes a GPU and the host");
            if (it.is_cuda()) device = it.device();
            // The kernel gives an empty output its size.
            needs_host |= !it.is_cuda() ? it.dim() > 0 || is_written(parameters[index])
                                        : parameters[index].is_out() && it.numel() == 0;
            return false;
        });
    }
    TORCH_CHECK(device, op.operator_name(), " is not modelled");
    // A scalar on the host is read now.
    const auto own = [&](const IValue& it) {
        const bool is_read_now = !needs_host && it.isTensor() && it.toTensor().is_cpu();
        return for_kernel(op.schema().name().c_str(), is_read_now ? it.deepcopy() : it);
    };
    const auto kernel = [op, makers = c10::fmap(arguments, own)] {
        const at::AutoDispatchBelowADInplaceOrView below_autograd;
        Stack values = c10::fmap(makers, [](const auto& make) { return make(); });
        op.callBoxed(values);
        return values;
    };
    Stack results;
    if (needs_host) {
        on(current_stream(*device), cuStreamSynchronize);
        results = kernel();
    } else {
        on(current_stream(*device), [&](CUstream raw) { return model::submit(raw, kernel); });
    }
    for (size_t index = 0; index < returns.size(); index++) {
        if (!is_written(returns[index])) {
            const IValue& it = results[index];
            stack->push_back(it.isTensor() && it.toTensor().defined() ? it.toTensor().to(*device) : it);
            continue;
        }
        const Tensor& output = arguments[written[index]].toTensor();
        if (needs_host && output.numel() == 0 && results[index].toTensor().numel() > 0) {
            output.resize_(results[index].toTensor().sizes()).copy_(results[index].toTensor());
        }
        stack->push_back(output);
    }
}

// The CPU's kernels for views touch no data.
void dense(const OperatorHandle& op, Stack* stack) {
    const auto& returns = op.schema().returns();
    const bool is_view = !returns.empty() && returns[0].alias_info() && !is_written(returns[0]);
    is_view ? op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack) : launch(op, stack);
}

// Those that tests and the backend use are made of dense operators, but for `coalesce`.
void sparse(const OperatorHandle& op, Stack* stack) {
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::SparseCPU), stack);
}

Tensor coalesce(const Tensor& it) { return it.cpu().coalesce().to(it.device()); }

using Dtype = std::optional<at::ScalarType>;
using Layout = std::optional<at::Layout>;
using Format = std::optional<at::MemoryFormat>;
constexpr c10::DispatchKeySet CUDA(c10::DispatchKey::CUDA);

Tensor empty(at::IntArrayRef sizes, Dtype dtype, Layout, std::optional<Device> device, std::optional<bool>,
             Format format) {
    const c10::OptionalDeviceGuard guard(device);
    return at::detail::empty_generic(sizes, &allocator, CUDA, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides, Dtype dtype, Layout, std::optional<Device> device,
                     std::optional<bool>) {
    const c10::OptionalDeviceGuard guard(device);
    return at::detail::empty_strided_generic(sizes, strides, &allocator, CUDA, c10::dtype_or_default(dtype));
}

void resize_storage(c10::StorageImpl* storage, size_t bytes) {
    const c10::DeviceGuard guard(storage->device());
    c10::DataPtr other = allocator.allocate(bytes);
    if (const size_t kept = std::min(bytes, storage->nbytes())) allocator.copy_data(other.get(), storage->data(), kept);
    storage->set_data_ptr_noswap(std::move(other));
    storage->set_nbytes(bytes);
}

const Tensor& resize(const Tensor& it, at::IntArrayRef sizes, Format) {
    if (it.sizes() == sizes) return it;
    const size_t bytes = at::detail::computeStorageNbytesContiguous(sizes, it.itemsize(), it.storage_offset());
    if (bytes > it.storage().nbytes()) resize_storage(it.storage().unsafeGetStorageImpl(), bytes);
    it.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
    return it;
}

void record_stream(Tensor& it, Stream stream) { Guard().recordDataPtrOnStream(it.storage().data_ptr(), stream); }

C10_REGISTER_GUARD_IMPL(CUDA, Guard);

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
    c10::SetAllocator(c10::kCUDA, &allocator);
    library.impl("empty.memory_format", empty);
    library.impl("empty_strided", empty_strided);
    library.impl("resize_", resize);
    library.impl("record_stream", record_stream);
    library.impl("copy_", torch::CppFunction::makeFromBoxedFunction<launch>());
}

TORCH_LIBRARY_IMPL(aten, SparseCUDA, library) {
    library.impl("_coalesce", coalesce);
    // These have a kernel for all other layouts, which would come before the fallback.
    for (const char* name : {"is_coalesced", "sparse_dim", "dense_dim", "indices", "values", "clone", "copy_"}) {
        library.impl(name, torch::CppFunction::makeFromBoxedFunction<sparse>());
    }
}

TORCH_LIBRARY_IMPL(_, CUDA, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<dense>()); }

TORCH_LIBRARY_IMPL(_, SparseCUDA, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<sparse>()); }

}  // namespace

extern "C" void resize_bytes(c10::StorageImpl* storage, size_t bytes) { resize_storage(storage, bytes); }

extern "C" void delay_stream(unsigned microseconds) {
    on(current_stream(c10::kCUDA), [=](CUstream raw) { return model::submit(raw, [=] { usleep(microseconds); }); });
}

extern "C" void begin_capture() {
    captures = true;
    on(current_stream(c10::kCUDA), [](CUstream raw) { return cuStreamBeginCapture(raw, CU_STREAM_CAPTURE_MODE_GLOBAL); });
}

extern "C" int is_capturing() {
    const Stream stream = current_stream(c10::kCUDA);
    const Context context(stream.device_index());
    return model::is_capturing(handle(stream));
}

// These return the driver's code.
extern "C" int end_capture(CUgraphExec* executable) {
    const Stream stream = current_stream(c10::kCUDA);
    const Context context(stream.device_index());
    CUgraph graph;
    TRY(cuStreamEndCapture(handle(stream), &graph));
    TRY(cuGraphInstantiate(executable, graph, 0));
    return cuGraphDestroy(graph);
}

extern "C" int replay(CUgraphExec executable) {
    const Stream stream = current_stream(c10::kCUDA);
    const Context context(stream.device_index());
    return cuGraphLaunch(executable, handle(stream));
}

}  // namespace on_model

namespace at {

// With these, CUDA is PyTorch's accelerator, and autograd minds its streams.
struct CUDAHooks final : CUDAHooksInterface {
    explicit CUDAHooks(CUDAHooksArgs) {}
    void init() const override {}
    bool isBuilt() const override { return true; }
    bool isAvailable() const override { return true; }
    bool hasCUDA() const override { return true; }
    bool hasPrimaryContext(DeviceIndex) const override { return true; }
    DeviceIndex deviceCount() const override { return model::DEVICES; }
    DeviceIndex getCurrentDevice() const override { return on_model::Guard::current_device; }
};

REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at

namespace c10d {

// DDP wants one for its statistics.
struct NoTimer final : Timer {
    explicit NoTimer(c10::Device) {}
    std::optional<int64_t> measureDifference(Event, Event) override { return {}; }
};

C10_REGISTER_TYPED_CLASS(TimerRegistry, c10::kCUDA, NoTimer)

}  // namespace c10d
