// The group that a backend's collectives on CUDA tensors use.
//
// It is a twin of the backend's own, so the CPU and the GPU each have their order, as they do with Gloo and NCCL.
// A thread may then save a checkpoint, with collectives on the CPU, while another trains. They fail together.
#pragma once

#include <c10/core/impl/VirtualGuardImpl.h>

#include <mutex>

#include "api.hpp"

namespace rankwise {

class GpuLane {
public:
    // Null until the first such collective.
    std::shared_ptr<RwGroup> group() const {
        const std::lock_guard lock(mutex_);
        return group_;
    }

    // The first call waits for the other ranks.
    std::shared_ptr<RwGroup> need(const RwGroup* parent) {
        if (auto known = group()) return known;
        const std::lock_guard forming(forming_);
        if (auto known = group()) return known;
        RwGroup* twin = nullptr;
        check(api->twin(parent, &twin));
        const std::lock_guard lock(mutex_);
        group_.reset(twin, Release());
        return group_;
    }

    // Where a graph's asynchronous collectives branch off to. One stream keeps them in order.
    c10::Stream branch(c10::Device device) {
        const std::lock_guard lock(mutex_);
        if (!branch_) branch_ = c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device, true);
        return *branch_;
    }

private:
    std::mutex forming_;
    mutable std::mutex mutex_;
    std::shared_ptr<RwGroup> group_;
    std::optional<c10::Stream> branch_;
};

}  // namespace rankwise
