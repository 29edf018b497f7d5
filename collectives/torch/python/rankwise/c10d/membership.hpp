// Which group a backend uses, and who it is there. A backend can be given another.
#pragma once

#include <numeric>
#include <vector>

#include "gpu_lane.hpp"

namespace rankwise {

inline std::vector<uint64_t> count_to(size_t size) {
    std::vector<uint64_t> ranks(size);
    std::iota(ranks.begin(), ranks.end(), 0);
    return ranks;
}

struct Membership {
    // `group` may be null.
    Membership(RwGroup* group, int rank, std::vector<uint64_t> job_ranks, bool is_newcomer = false)
        : rank(rank), job_ranks(std::move(job_ranks)), is_newcomer(is_newcomer && !group) {
        if (group) this->group.reset(group, Release());
    }

    std::shared_ptr<RwGroup> group;
    std::shared_ptr<GpuLane> gpu_lane = std::make_shared<GpuLane>();
    int rank;
    // Who its ranks are in the job.
    std::vector<uint64_t> job_ranks;
    // It has no group because it has yet to be admitted to a running job.
    bool is_newcomer;

    int size() const { return int(job_ranks.size()); }

    // The groups that it has at present, the GPU's first.
    std::vector<std::shared_ptr<RwGroup>> groups() const {
        std::vector all{gpu_lane->group(), group};
        std::erase(all, nullptr);
        return all;
    }

    // The group, or else an error that says why there is none.
    const RwGroup* need() const {
        if (group) return group.get();
        raise(is_newcomer ? "this rank is still joining a running job, whose other ranks are past this call. "
                            "Collectives belong after the loop over `job.batches()`, or under `if job.step == 0`"
                          : "the group has no members until a call of reconfigure has succeeded");
    }
};

// PyTorch's groups, and before 2.14 its backends, declare their rank and size as constants. They are
// made on the heap and read afresh in each call, so they can be written all the same.
inline void overwrite(const int& field, int value) { const_cast<int&>(field) = value; }

}  // namespace rankwise
