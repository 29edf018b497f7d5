// The kernel of every operator on a lazy bucket, or on a gradient that one stands for.
#pragma once

#include <ATen/Parallel.h>

#include <span>

#include "bucket.hpp"

namespace rankwise {

// The model whose buckets DDP is making on this thread, or 0.
inline thread_local int64_t model_being_bucketed = 0;

class LazyKernel {
public:
    // `is_ours` says whether an argument is a group whose backend for the CPU is ours.
    static void call(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack,
                     bool (*is_ours)(const c10::IValue&)) {
        static const auto EMPTY = find("aten::empty", "memory_format"), VIEW = find("aten::as_strided", ""),
                          SUM = find("c10d::allreduce_", "");
        const auto arguments = std::span(*stack).last(op.schema().arguments().size());
        const c10::DispatchKeySet rest = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, LAZY);
        // A mode of the program's gets to see what it would have seen.
        const bool is_observed = keys.has_any(c10::python_ks);
        if (!is_observed && note(op, arguments, stack)) return;
        if (!is_observed && op == VIEW && Bucket::of(arguments[0].toTensor())) {
            const c10::impl::ExcludeDispatchKeyGuard guard(LAZY);
            return op.redispatchBoxed(rest, stack);
        }
        // The backend prepares what it takes.
        if (is_observed || op != SUM || !is_ours(arguments[1])) std::ranges::for_each(arguments, prepare);
        op.redispatchBoxed(rest, stack);
        if (!model_being_bucketed || is_observed || op != EMPTY) return;
        const Tensor& made = stack->back().toTensor();
        if (!made.is_cpu() || !made.is_floating_point() || made.itemsize() == 1 || made.dim() != 1) return;
        const BucketLock lock;
        Bucket::adopt(made, model_being_bucketed);
    }

private:
    static c10::OperatorHandle find(const char* name, const char* overload) {
        return c10::Dispatcher::singleton().findSchemaOrThrow(name, overload);
    }

    static void prepare(const c10::IValue& argument) {
        if (argument.isTensor()) Bucket::prepare_for_use(argument.toTensor());
        if (argument.isList()) std::ranges::for_each(argument.toListRef(), prepare);
    }

    // Does what DDP does to a bucket. If it says true, the result has replaced the arguments.
    static bool note(const c10::OperatorHandle& op, std::span<c10::IValue> arguments, torch::jit::Stack* stack) {
        static const auto PRODUCT = find("aten::mul", "out"), ZERO = find("aten::zero_", ""),
                          COPY = find("aten::copy_", "");
        if (op != PRODUCT && op != ZERO && op != COPY) return false;
        const auto tensor = [&](size_t index) -> const Tensor& { return arguments[index].toTensor(); };
        const Tensor result = tensor(op == PRODUCT ? 2 : 0);
        const bool is_done = op == PRODUCT ? multiply(result, tensor(0), tensor(1))
                             : op == ZERO  ? zero(result)
                                           : copy(result, tensor(1));
        if (!is_done) return false;
        torch::jit::drop(*stack, arguments.size());
        stack->emplace_back(result);
        return true;
    }

    static bool multiply(const Tensor& view, const Tensor& gradient, const Tensor& factor) {
        const bool is_number = factor.unsafeGetTensorImpl()->is_wrapped_number() && factor.dtype() == at::kDouble;
        const Tensor parameter = current_parameter();
        // Several threads copy faster than one sums, and a sum in the background then hides behind them.
        if (!is_number || !parameter.defined() || at::get_num_threads() > 1) return false;
        const BucketLock lock;
        Bucket* bucket = Bucket::of(view);
        return bucket && bucket->note_product(view, gradient, *factor.const_data_ptr<double>(), parameter);
    }

    static bool zero(const Tensor& view) {
        const BucketLock lock;
        Bucket* bucket = Bucket::of(view);
        return bucket && bucket->note_zeros(view);
    }

    static bool copy(const Tensor& gradient, const Tensor& view) {
        {
            const BucketLock lock;
            Bucket* bucket = Bucket::of(view);
            if (!bucket) return false;
            if (bucket->has_given(view, gradient)) return true;
        }
        Bucket::prepare_for_use(gradient);
        const c10::impl::ExcludeDispatchKeyGuard guard(LAZY);
        gradient.copy_(view);
        return true;
    }
};

}  // namespace rankwise
