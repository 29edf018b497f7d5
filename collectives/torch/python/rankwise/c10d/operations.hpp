// Each of PyTorch's operations as a plan. Equivalent forms give the same steps, so ranks may mix them.
#pragma once

#include <map>
#include <numeric>
#include <torch/csrc/distributed/c10d/Types.hpp>

#include "plan.hpp"

namespace rankwise {

using c10d::ReduceOp;

inline const char* name(const ReduceOp& op) {
    constexpr const char* NAMES[] = {"SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR", "PREMUL_SUM"};
    if (op.op_ >= std::size(NAMES)) refuse("ReduceOp number ", int(op.op_), " is not supported");
    return NAMES[op.op_];
}

// A reduction that suits a tensor. Integers are judged by the library.
struct Reduction {
    uint8_t code;
    // PREMUL_SUM's, which is this rank's own. The products are then summed.
    Tensor factor;

    Reduction(const ReduceOp& op, const Tensor& tensor) : code(op.op_) {
        const at::ScalarType dtype = tensor.scalar_type();
        const bool is_premul = code == ReduceOp::PREMUL_SUM, is_sum = is_premul || code <= ReduceOp::AVG;
        const char* op_name = name(op);
        check_reducible(dtype);
        const bool suits_complex = is_sum || (code == ReduceOp::PRODUCT && complex_code(tensor));
        if (tensor.is_complex() ? !suits_complex : is_premul && !tensor.is_floating_point()) {
            refuse(op_name, " cannot reduce ", name(dtype));
        }
        if (!is_premul) return;
        const auto* given = static_cast<const c10d::NCCLPreMulSumSupplement*>(op.supplement_.get());
        if (!given) refuse("PREMUL_SUM needs a factor");
        const Unobserved unobserved;
        code = ReduceOp::SUM;
        factor = given->tensor_factor.defined() ? given->tensor_factor.reshape({}).to(
                                                      tensor.device(), given->tensor_factor.scalar_type(), false, true)
                                                : at::scalar_tensor(given->double_factor, at::kDouble);
    }

    // Products of narrow floats are kept in f32, where they neither overflow nor vanish.
    static at::ScalarType wide(const Tensor& tensor) {
        return tensor.itemsize() == 1 ? at::kFloat : at::promote_types(tensor.scalar_type(), at::kFloat);
    }

    Tensor read(Plan& plan, const Tensor& input) const {
        return factor.defined() ? plan.copy_in(input, wide(input), factor) : plan.read(input);
    }

    // For an operation in place.
    Tensor update(Plan& plan, const Tensor& data, bool aside = false) const {
        if (!factor.defined()) return plan.write(data, true, aside);
        if (aside || !is_flat(plan.take(data)) || wide(data) != data.scalar_type())
            return plan.copy_out(data, read(plan, data));
        const Tensor held = snapshot(data);
        plan.before.push_back({held, held, factor});
        return data;
    }

    // Where the result for `output` is to go.
    Tensor result(Plan& plan, const Tensor& output) const {
        if (!factor.defined() || wide(output) == output.scalar_type()) return output;
        return plan.copy_out(output, Plan::like(plan.take(output), wide(output)));
    }
};

inline void check_count(const char* what, size_t count, size_t expected) {
    if (count != expected) refuse(what, " has ", count, " items, but must have ", expected);
}

inline void check_alike(const Tensor& output, const Tensor& input) {
    if (output.dtype() != input.dtype())
        refuse("the call mixes ", name(output.scalar_type()), " and ", name(input.scalar_type()));
}

inline int64_t peer(const Plan& plan, const char* role, int64_t rank) {
    if (rank < 0 || rank >= plan.size) refuse(role, " ", rank, " is out of range for a group of ", plan.size);
    return rank;
}

inline Counts lengths(at::TensorList parts) {
    Counts counts;
    for (const Tensor& part : parts) counts.push_back(length(part));
    return counts;
}

// None if the parts are even.
inline Counts uneven(at::TensorList parts) {
    Counts counts = lengths(parts);
    if (std::adjacent_find(counts.begin(), counts.end(), std::not_equal_to()) == counts.end()) counts.clear();
    return counts;
}

// Joins a list with a tensor for each rank, in which this rank's, or if `even` each, is like `own`.
inline Tensor join(Plan& plan, at::TensorList parts, bool is_output, const Tensor& own, bool even) {
    check_count(is_output ? "the list of outputs" : "the list of inputs", parts.size(), plan.size);
    for (int rank = 0; rank < plan.size; ++rank) {
        check_alike(parts[rank], own);
        if ((even || rank == plan.rank) && parts[rank].numel() != own.numel()) {
            refuse(is_output ? "output " : "input ", rank, " has ", parts[rank].numel(), " elements, but must have ",
                   own.numel());
        }
    }
    return plan.join(parts, is_output);
}

inline void exchange(Plan& plan, Step step, const Tensor& output, const Tensor& input) {
    check_alike(output, input);
    const auto [source, target] = plan.pair(input, output);
    plan.step(std::move(step), source, target);
}

// A step for each dtype, since the library's lists have one.
inline void coalesce(Plan& plan, const Step& step, const Tensors& inputs, const Tensors& outputs) {
    std::map<std::pair<uint8_t, bool>, std::pair<Tensors, Tensors>> by_dtype;
    for (size_t index = 0; index < outputs.size(); ++index) {
        const Tensor& own = inputs.empty() ? outputs[index] : inputs[index];
        auto& [sources, targets] = by_dtype[{element(own.scalar_type()), step.takes_as_complex(own)}];
        if (!inputs.empty()) sources.push_back(inputs[index]);
        targets.push_back(outputs[index]);
    }
    for (const auto& [dtype, lists] : by_dtype) plan.step(step, lists.first, lists.second);
}

inline void broadcast(Plan& plan, const Tensor& data, int64_t root) {
    const bool is_root = peer(plan, "root", root) == plan.rank;
    plan.step({.kind = RW_BROADCAST, .peer = root}, {}, is_root ? plan.read(data) : plan.write(data, false));
}

inline void all_reduce(Plan& plan, const Tensor& data, const ReduceOp& op) {
    const Reduction reduction(op, data);
    plan.step({RW_ALL_REDUCE, reduction.code}, {}, reduction.update(plan, data));
}

inline void all_reduce_coalesced(Plan& plan, const Tensors& tensors, const ReduceOp& op) {
    for (const Tensor& tensor : tensors) plan.take(tensor);
    const bool aside = overlap(tensors, {});
    Step step{RW_ALL_REDUCE};
    Tensors flat;
    for (const Tensor& tensor : tensors) {
        const Reduction reduction(op, tensor);
        step.reduction = reduction.code;
        flat.push_back(reduction.update(plan, tensor, aside));
    }
    coalesce(plan, step, {}, flat);
}

inline void reduce(Plan& plan, const Tensor& data, const ReduceOp& op, int64_t root) {
    const Reduction reduction(op, data);
    const bool is_root = peer(plan, "root", root) == plan.rank;
    plan.step({RW_REDUCE, reduction.code, root}, {},
              is_root ? reduction.update(plan, data) : reduction.read(plan, data));
}

inline void all_gather(Plan& plan, const Tensor& output, const Tensor& input, Counts counts = {}) {
    check_alike(plan.take(output), plan.take(input));
    const bool is_in_place = counts.empty() && is_flat(output) && is_flat(input) &&
                             input.numel() * plan.size == output.numel() &&
                             begin_of(input) == begin_of(output) + plan.rank * input.nbytes();
    if (is_in_place) return plan.step({RW_ALL_GATHER_IN_PLACE}, {}, output);
    exchange(plan, {.kind = RW_ALL_GATHER, .counts = std::move(counts)}, output, input);
}

inline void all_gather_coalesced(Plan& plan, const Tensors& outputs, const Tensors& inputs) {
    check_count("the list of outputs", outputs.size(), inputs.size());
    if (inputs.size() == 1) return all_gather(plan, outputs[0], inputs[0]);
    Tensors sources;
    for (size_t index = 0; index < inputs.size(); ++index) {
        check_alike(outputs[index], inputs[index]);
        sources.push_back(plan.read(inputs[index]));
    }
    coalesce(plan, {RW_ALL_GATHER}, sources, plan.write_all(outputs, false, sources));
}

// `rows` has a list for each rank, with a tensor for each input.
inline void all_gather_rows(Plan& plan, const std::vector<Tensors>& rows, const Tensors& inputs) {
    check_count("the list of output lists", rows.size(), plan.size);
    for (const Tensors& row : rows) check_count("a list of outputs", row.size(), inputs.size());
    plan.output_lists = rows.size();
    Tensors wholes;
    for (size_t index = 0; index < inputs.size(); ++index) {
        Tensors column;
        for (const Tensors& row : rows) column.push_back(row[index]);
        wholes.push_back(join(plan, column, true, inputs[index], true));
    }
    all_gather_coalesced(plan, wholes, inputs);
}

// `whole` gives the tensor with all parts, and is asked only on the root.
template <typename Whole>
void rooted(Plan& plan, RwKind kind, const Tensor& part, int64_t root, Whole whole) {
    const auto nothing = [&] {
        const Unobserved unobserved;
        return at::empty({0}, plan.take(part).options());
    };
    const Tensor all = peer(plan, "root", root) == plan.rank ? whole() : nothing();
    exchange(plan, {.kind = kind, .peer = root}, kind == RW_GATHER ? all : part, kind == RW_GATHER ? part : all);
}

inline void reduce_scatter(Plan& plan, const Tensor& output, const Tensor& input, const ReduceOp& op,
                           Counts counts = {}) {
    check_alike(output, input);
    const Reduction reduction(op, input);
    const Step step{.kind = RW_REDUCE_SCATTER, .reduction = reduction.code, .counts = std::move(counts)};
    exchange(plan, step, reduction.result(plan, output), reduction.read(plan, input));
}

inline void reduce_scatter_coalesced(Plan& plan, const Tensors& outputs, const Tensors& inputs, const ReduceOp& op) {
    check_count("the list of outputs", outputs.size(), inputs.size());
    Step step{RW_REDUCE_SCATTER};
    Tensors sources, targets;
    for (size_t index = 0; index < inputs.size(); ++index) {
        check_alike(outputs[index], inputs[index]);
        const Reduction reduction(op, inputs[index]);
        step.reduction = reduction.code;
        sources.push_back(reduction.read(plan, inputs[index]));
        targets.push_back(reduction.result(plan, outputs[index]));
    }
    coalesce(plan, step, sources, plan.write_all(targets, false, sources));
}

// Adds each rank's length to `counts`. The splits count rows, and none means even ones.
inline void split(const Plan& plan, const char* what, const Tensor& tensor, std::vector<int64_t> splits,
                  Counts& counts) {
    const int64_t rows = tensor.dim() ? tensor.size(0) : 1;
    if (splits.empty()) {
        if (rows % plan.size)
            refuse("the ", what, " has ", rows, " rows, which ", plan.size, " ranks cannot share evenly");
        splits.assign(plan.size, rows / plan.size);
    }
    const bool are_in_range =
        std::all_of(splits.begin(), splits.end(), [&](int64_t it) { return it >= 0 && it <= rows; });
    if (std::ssize(splits) != plan.size || !are_in_range || std::reduce(splits.begin(), splits.end()) != rows) {
        refuse("the ", what, " splits ", at::IntArrayRef(splits), " don't share ", rows, " rows among ", plan.size,
               " ranks");
    }
    for (const int64_t split : splits) counts.push_back(split * (length(tensor) / std::max<int64_t>(rows, 1)));
}

inline void all_to_all(Plan& plan, const Tensor& output, const Tensor& input, const std::vector<int64_t>& received,
                       const std::vector<int64_t>& sent) {
    Step step{RW_ALL_TO_ALL};
    split(plan, "input", plan.take(input), sent, step.counts);
    split(plan, "output", plan.take(output), received, step.counts);
    exchange(plan, std::move(step), output, input);
}

inline void all_to_all(Plan& plan, const Tensors& outputs, const Tensors& inputs) {
    check_count("the list of inputs", inputs.size(), plan.size);
    const Tensor& own = inputs[plan.rank];
    const Tensor input = join(plan, inputs, false, own, false), output = join(plan, outputs, true, own, false);
    Step step{.kind = RW_ALL_TO_ALL, .counts = lengths(inputs)};
    step.counts.append(lengths(outputs));
    exchange(plan, std::move(step), output, input);
}

inline void send(Plan& plan, const Tensor& data, int to, int tag) {
    plan.step({.kind = RW_SEND, .peer = peer(plan, "destination", to), .tag = tag}, plan.read(data), {});
}

inline void recv(Plan& plan, const Tensor& data, std::optional<int> source, int tag) {
    // A short message leaves the rest of the tensor as it is.
    plan.step({.kind = RW_RECV, .peer = source ? peer(plan, "source", *source) : -1, .tag = tag}, {},
              plan.write(data, true));
}

}  // namespace rankwise
