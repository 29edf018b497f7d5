// One call from PyTorch, as the library's steps and the copies around them.
//
// The library trusts its spans. So all come from `step`, and the other methods see to it that none
// which is written overlaps another.
#pragma once

#include <c10/core/impl/VirtualGuardImpl.h>

#include <functional>
#include <torch/csrc/distributed/c10d/Types.hpp>

#include "bucket.hpp"

namespace rankwise {

// `to = from * factor`, where the factor may be undefined.
struct Copy {
    Tensor to, from, factor;
};

inline void perform(const std::vector<Copy>& copies) {
    if (copies.empty()) return;
    const Unobserved unobserved;
    for (const auto& [to, from, factor] : copies) {
        if (!to.is_same(from)) to.copy_(from);
        if (factor.defined()) to.mul_(factor);
    }
}

using Counts = c10::SmallVector<size_t, 0>;

struct Step {
    RwKind kind;
    uint8_t reduction = 0;
    int64_t peer = 0;
    int64_t tag = 0;
    // Of real numbers.
    Counts counts = {};

    // PyTorch has only sums of its real views, so any other reduction of one is the program's, of real numbers.
    bool takes_as_complex(const Tensor& tensor) const {
        return reduction <= c10d::ReduceOp::AVG ? holds_complex(tensor) : tensor.is_complex();
    }
};

class Plan {
public:
    Plan(int rank, int size) : rank(rank), size(size) {}

    int rank, size;
    // The call's stream, if its tensors are on a GPU.
    std::optional<c10::Stream> stream;
    // They fill stand-ins for the tensors that cannot be used where they lie, and empty them.
    std::vector<Copy> before, after;
    // What takes the place of the steps if each depends on the result of the last.
    std::function<void(const RwGroup*, int64_t timeout)> procedure;
    size_t bytes = 0;
    // Whether it is one of DDP's that waits for the end of the backward pass.
    bool is_postponed = false;
    // Whether it is in the order of the GPU's collectives though it has no tensors.
    bool follows_gpu = false;
    // How many lists of equal length the call's outputs came in.
    size_t output_lists = 1;

    // Checks a tensor of the call.
    const Tensor& take(const Tensor& tensor) {
        check_dense(tensor);
        Bucket::prepare_for_use(tensor);
        take_device(tensor.device());
        return tensor;
    }

    void take_device(at::Device device) {
        if (!device.is_cpu() && !device.is_cuda())
            refuse("rankwise takes CPU and CUDA tensors, but this one is on ", device);
        if (device_ && *device_ != device) refuse("the call mixes the devices ", *device_, " and ", device);
        if (!device_ && device.is_cuda()) stream = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
        device_ = device;
    }

    // These give a flat tensor: the one that was passed, or a stand-in.
    Tensor read(const Tensor& tensor) { return is_flat(take(tensor)) ? tensor : copy_in(tensor); }

    Tensor write(const Tensor& tensor, bool reads, bool aside = false) {
        if (is_flat(take(tensor)) && !aside) return tensor;
        return copy_out(tensor, reads ? copy_in(tensor) : like(tensor));
    }

    // Outputs that may overlap each other, or the inputs `beside` them.
    Tensors write_all(at::TensorList tensors, bool reads, at::TensorList beside = {}) {
        for (const Tensor& tensor : tensors) take(tensor);
        const bool aside = overlap(tensors, beside);
        Tensors flat;
        for (const Tensor& tensor : tensors) flat.push_back(write(tensor, reads, aside));
        return flat;
    }

    // An input and an output. If they overlap, the smaller gets a stand-in.
    std::pair<Tensor, Tensor> pair(const Tensor& input, const Tensor& output) {
        const Tensor source = read(input);
        if (!overlap(take(output), source)) return {source, write(output, false)};
        if (input.numel() <= output.numel()) return {copy_in(input), output};
        return {source, write(output, false, true)};
    }

    // One flat tensor that is these back to back, as in memory they may already be.
    Tensor join(at::TensorList parts, bool is_output) {
        int64_t total = 0;
        for (const Tensor& part : parts) total += take(part).numel();
        const Unobserved unobserved;
        if (are_joined(parts)) return standing_for(parts[0], parts[0].as_strided({total}, {1}));
        const Tensor whole = standing_for(parts[0], at::empty({total}, parts[0].options()));
        int64_t start = 0;
        for (const Tensor& part : parts) {
            const Tensor place =
                whole.narrow(0, std::exchange(start, start + part.numel()), part.numel()).view(part.sizes());
            if (is_output) {
                copy_out(part, place);
            } else {
                before.push_back({place, snapshot(part), {}});
            }
        }
        return whole;
    }

    static Tensor like(const Tensor& tensor, std::optional<at::ScalarType> dtype = {}) {
        const Unobserved unobserved;
        const auto options = tensor.options().dtype(dtype.value_or(tensor.scalar_type()));
        return standing_for(tensor, at::empty(tensor.sizes(), options));
    }

    Tensor copy_in(const Tensor& tensor, std::optional<at::ScalarType> dtype = {}, const Tensor& factor = {}) {
        before.push_back({like(take(tensor), dtype), snapshot(tensor), factor});
        return before.back().to;
    }

    Tensor copy_out(const Tensor& output, const Tensor& stand_in) {
        check_unexpanded(output);
        // A stand-in for a stand-in is emptied first.
        const bool is_nested =
            std::any_of(after.rbegin(), after.rend(), [&](const Copy& it) { return it.from.is_alias_of(output); });
        after.insert(is_nested ? after.begin() : after.end(), {snapshot(output), stand_in, {}});
        return stand_in;
    }

    // Gives `output` what an earlier output has got.
    void duplicate(const Tensor& output, const Tensor& earlier) {
        check_unexpanded(output);
        after.push_back({snapshot(output), snapshot(earlier), {}});
    }

    // The tensors are flat.
    void step(Step step, at::TensorList inputs, at::TensorList outputs) {
        // The root of a broadcast, and the others in a reduce, only read.
        const bool writes = step.kind == RW_BROADCAST ? step.peer != rank : step.kind != RW_REDUCE || step.peer == rank;
        const std::optional<uint8_t> complex = complex_dtype(step, inputs, outputs);
        for (const Tensor& tensor : inputs) add_span(tensor, false, complex);
        for (const Tensor& tensor : outputs) add_span(tensor, writes, complex);
        for (size_t& count : step.counts) count /= complex ? 2 : 1;
        steps_.push_back({std::move(step), inputs.size(), outputs.size()});
    }

    c10::ArrayRef<c10::Storage> storages() const { return storages_; }

    // They point into this plan.
    c10::SmallVector<RwStep, 1> raw_steps() const {
        c10::SmallVector<RwStep, 1> all;
        const RwSpan* next = spans_.data();
        for (const auto& [it, inputs, outputs] : steps_) {
            all.push_back({uint8_t(it.kind), it.reduction, int32_t(it.peer), it.tag, next, inputs, next + inputs,
                           outputs, it.counts.data(), it.counts.size()});
            next += inputs + outputs;
        }
        return all;
    }

    // Does all of it on this thread. Throws `Failed`.
    void run(const RwGroup* group, int64_t timeout) const {
        if (procedure) return procedure(group, timeout);
        perform(before);
        const auto steps = raw_steps();
        pass_on(api->run(group, steps.data(), steps.size(), raw(stream), timeout));
        perform(after);
    }

private:
    static Tensor standing_for(const Tensor& original, const Tensor& stand_in) {
        return holds_complex(original) ? mark_as_complex(stand_in) : stand_in;
    }

    // The dtype of a step whose numbers count in pairs. A tensor that every rank has decides.
    static std::optional<uint8_t> complex_dtype(const Step& step, at::TensorList inputs, at::TensorList outputs) {
        const at::TensorList own = step.kind == RW_SCATTER || inputs.empty() ? outputs : inputs;
        if (own.empty() || !step.takes_as_complex(own[0])) return {};
        // A program may cut a real view of its own anywhere.
        const auto is_even = [](size_t count) { return count % 2 == 0; };
        const bool are_pairs = std::ranges::all_of(inputs, is_even, length) &&
                               std::ranges::all_of(outputs, is_even, length) &&
                               std::ranges::all_of(step.counts, is_even);
        return are_pairs ? complex_code(own[0]) : std::nullopt;
    }

    void add_span(const Tensor& flat, bool is_written, std::optional<uint8_t> complex) {
        // A tensor that was cloned lazily gets its own memory before it is written.
        void* data = is_written ? flat.mutable_data_ptr() : const_cast<void*>(flat.const_data_ptr());
        spans_.push_back({data, length(flat) / (complex ? 2 : 1), complex ? *complex : element(flat.scalar_type())});
        storages_.push_back(flat.storage());
        bytes += flat.nbytes();
    }

    std::optional<at::Device> device_;
    c10::SmallVector<std::tuple<Step, size_t, size_t>, 1> steps_;
    c10::SmallVector<RwSpan, 2> spans_;
    c10::SmallVector<c10::Storage, 2> storages_;
};

}  // namespace rankwise
