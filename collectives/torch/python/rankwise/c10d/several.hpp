// A group's own methods take several tensors from each rank, as if from several devices.
#pragma once

#include "sparse.hpp"

namespace rankwise {

inline void check_all_like(Plan& plan, const Tensors& tensors, const Tensor& model) {
    for (const Tensor& tensor : tensors) {
        check_alike(tensor, model);
        if (tensor.layout() != model.layout()) refuse("the call mixes ", model.layout(), " and ", tensor.layout());
        if (tensor.is_sparse()) {
            plan.take_device(tensor.device());
        } else {
            plan.take(tensor);
        }
        if (tensor.sizes() != model.sizes()) refuse("the call mixes shapes ", model.sizes(), " and ", tensor.sizes());
    }
}

inline const Tensor& first(const Tensors& tensors) {
    if (tensors.empty()) refuse("the list of tensors is empty");
    return tensors[0];
}

inline void broadcast_several(Plan& plan, const Tensors& tensors, int64_t root, int64_t root_tensor) {
    const Tensor& model = first(tensors);
    if (root_tensor < 0 || root_tensor >= std::ssize(tensors)) {
        refuse("root tensor ", root_tensor, " is out of range for a list of ", tensors.size());
    }
    const Tensor& source = tensors[root_tensor];
    broadcast(plan, source, root);
    if (tensors.size() == 1) return;
    check_all_like(plan, tensors, model);
    for (const Tensor& tensor : tensors) {
        if (!tensor.is_same(source)) plan.duplicate(tensor, source);
    }
}

inline Tensor combine(const ReduceOp& op, const Tensor& a, const Tensor& b) {
    switch (op.op_) {
        case ReduceOp::PRODUCT: return a * b;
        case ReduceOp::MIN: return at::minimum(a, b);
        case ReduceOp::MAX: return at::maximum(a, b);
        case ReduceOp::BAND: return at::bitwise_and(a, b);
        case ReduceOp::BOR: return at::bitwise_or(a, b);
        case ReduceOp::BXOR: return at::bitwise_xor(a, b);
        default: return a + b;
    }
}

inline void all_reduce_several(Plan& plan, const Tensors& tensors, const ReduceOp& op) {
    const Tensor& model = first(tensors);
    const auto describe = model.is_sparse() ? all_reduce_sparse : all_reduce;
    if (tensors.size() == 1) return describe(plan, model, op);
    check_all_like(plan, tensors, model);
    // What the procedure met later would fail the group.
    const Plan empty(plan.rank, plan.size);
    Tensors held;
    for (const Tensor& tensor : tensors) {
        Plan trial = empty;
        describe(trial, tensor, op);
        held.push_back(tensor.is_sparse() ? tensor : snapshot(tensor));
    }
    const bool is_bitwise = op.op_ >= ReduceOp::BAND && op.op_ <= ReduceOp::BXOR;
    const bool lacks_arithmetic =
        c10::isBarebonesUnsignedType(model.scalar_type()) || c10::isFloat8Type(model.scalar_type());
    if (lacks_arithmetic || (is_bitwise && model.is_floating_point())) {
        refuse(name(op), " cannot reduce several tensors of ", name(model.scalar_type()));
    }
    plan.bytes = SIZE_MAX;
    plan.procedure = [empty, held, op, describe](const RwGroup* group, int64_t timeout) {
        const Unobserved unobserved;
        Tensor total = held[0];
        for (const Tensor& tensor : at::TensorList(held).slice(1)) total = combine(op, total, tensor);
        Plan across = empty;
        describe(across, total, op);
        across.run(group, timeout);
        for (const Tensor& tensor : held) tensor.copy_(total);
    };
}

// Each list of `outputs` gets rank 0's inputs, then rank 1's, and so on.
inline void all_gather_several(Plan& plan, const std::vector<Tensors>& outputs, const Tensors& inputs) {
    const Tensor& model = first(inputs);
    check_count("the list of output lists", outputs.size(), inputs.size());
    if (inputs.size() == 1) {
        const Tensor whole = join(plan, outputs[0], true, model, false);
        return all_gather(plan, whole, model, uneven(outputs[0]));
    }
    check_all_like(plan, inputs, model);
    for (const Tensors& list : outputs) {
        check_count("a list of outputs", list.size(), inputs.size() * plan.size);
        check_all_like(plan, list, model);
    }
    plan.output_lists = outputs.size();
    const Tensor input = plan.join(inputs, false);
    all_gather(plan, plan.join(outputs[0], true), input);
    for (size_t list = 1; list < outputs.size(); ++list) {
        for (size_t at = 0; at < outputs[0].size(); ++at) plan.duplicate(outputs[list][at], outputs[0][at]);
    }
}

}  // namespace rankwise
