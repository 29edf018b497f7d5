// The all-reduce of a sparse tensor: everyone gathers all entries, and adds them up alike.
#pragma once

#include <c10/util/hash.h>

#include "operations.hpp"

namespace rankwise {

inline void sum_sparse(const Plan& empty, const RwGroup* group, int64_t timeout, const Tensor& tensor, bool is_mean) {
    const Unobserved unobserved;
    const auto gather = [&](const Tensor& rows, const std::vector<int64_t>& counts) {
        std::vector<int64_t> shape = rows.sizes().vec();
        shape[0] = std::reduce(counts.begin(), counts.end());
        const Tensor whole = at::empty(shape, rows.options());
        Plan plan = empty;
        all_gather(plan, whole, rows, lengths(whole.split_with_sizes(counts)));
        plan.run(group, timeout);
        return whole;
    };
    const Tensor ours = tensor.coalesce(), indices = ours._indices();
    const int64_t form = c10::get_hash(is_mean, ours.sparse_dim(), ours.sizes().vec());
    const Tensor header = at::tensor({indices.size(1), form}, at::kLong).view({1, 2}).to(indices.device());
    const Tensor headers = gather(header, std::vector<int64_t>(empty.size, 1)).cpu();
    std::vector<int64_t> entries, others;
    for (int rank = 0; rank < empty.size; ++rank) {
        const int64_t* theirs = headers.const_data_ptr<int64_t>() + 2 * rank;
        entries.push_back(theirs[0]);
        if (theirs[1] != form) others.push_back(rank);
    }
    if (!others.empty()) {
        refuse("the sparse all_reduce has the shape ", ours.sizes(),
               " here, but another shape or reduction on the group's ranks ", at::IntArrayRef(others));
    }
    const Tensor all_indices = gather(indices.t(), entries).t(), all_values = gather(ours._values(), entries);
    const Tensor total =
        at::_sparse_coo_tensor_unsafe(all_indices, all_values, ours.sizes(), ours.options()).coalesce();
    if (is_mean) total._values().div_(empty.size);
    tensor.copy_(total);
}

inline void all_reduce_sparse(Plan& plan, const Tensor& tensor, const ReduceOp& op) {
    const bool is_mean = op.op_ == ReduceOp::AVG;
    if (op.op_ != ReduceOp::SUM && !is_mean) refuse(name(op), " cannot reduce a sparse tensor");
    const bool is_integral = !tensor.is_floating_point() && !tensor.is_complex();
    if ((is_mean && is_integral) || c10::isFloat8Type(tensor.scalar_type())) {
        refuse(name(op), " cannot reduce a sparse tensor of ", name(tensor.scalar_type()));
    }
    element(tensor.scalar_type());
    check_reducible(tensor.scalar_type());
    plan.take_device(tensor.device());
    plan.bytes = SIZE_MAX;
    plan.procedure = [empty = Plan(plan.rank, plan.size), tensor, is_mean](const RwGroup* group, int64_t timeout) {
        sum_sparse(empty, group, timeout, tensor, is_mean);
    };
}

}  // namespace rankwise
