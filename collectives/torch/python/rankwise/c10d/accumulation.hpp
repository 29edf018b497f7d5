// What autograd is doing to a parameter's gradient on this thread, as DDP's hook finds it.
#pragma once

#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include "tensors.hpp"

namespace rankwise {

// The parameter whose gradient has just been accumulated, if any.
inline Tensor current_parameter() {
    const auto node = torch::autograd::get_current_node();
    const auto* accumulator = dynamic_cast<const torch::autograd::AccumulateGrad*>(node.get());
    return accumulator ? accumulator->variable : Tensor();
}

// A first gradient takes over the memory of the tensor that arrives, which autograd holds until the hooks
// have run. This hook notes that tensor, so that it is not taken for an alias of the program's.
class Arrival final : public torch::autograd::FunctionPreHook {
public:
    static void watch(const Tensor& parameter) {
        const auto node = torch::autograd::impl::try_get_grad_accumulator(parameter);
        const auto is_ours = [](const auto& hook) { return dynamic_cast<Arrival*>(hook.get()); };
        if (node && std::ranges::none_of(node->pre_hooks(), is_ours)) node->add_pre_hook(std::make_unique<Arrival>());
    }

    // Whether the program can reach the memory of the current parameter's gradient through no other tensor.
    static bool has_no_alias(const Tensor& gradient) {
        const c10::Storage& storage = gradient.storage();
        return storage.use_count() == 1 + (storage.unsafeGetStorageImpl() == storage_ ? holders_ : 0);
    }

    Tensors operator()(const Tensors& gradients) override {
        const Tensor& it = gradients.at(0);
        storage_ = it.has_storage() ? it.storage().unsafeGetStorageImpl() : nullptr;
        holders_ = 1 + (storage_ && it.is_view() && it._base().use_count() == 1);
        return gradients;
    }

    // Compiled autograd needs nothing of it.
    void compiled_args(torch::dynamo::autograd::CompiledNodeArgs&) const override {}

private:
    static inline thread_local const c10::StorageImpl* storage_ = nullptr;
    static inline thread_local size_t holders_ = 0;
};

}  // namespace rankwise
