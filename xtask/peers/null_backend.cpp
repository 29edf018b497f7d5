// A backend that does nothing, to time what PyTorch itself adds to a call.

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/library.h>

namespace {

using Handle = c10::intrusive_ptr<c10d::Work>;

struct Done final : c10d::Work {
    bool wait(std::chrono::milliseconds) override { return true; }
};

struct Null final : c10d::Backend {
    using c10d::Backend::Backend;

    const std::string getBackendName() const override { return "null"; }

    Handle allreduce(std::vector<at::Tensor>&, const c10d::AllreduceOptions&) override {
        return c10::make_intrusive<Done>();
    }

    Handle barrier(const c10d::BarrierOptions&) override { return c10::make_intrusive<Done>(); }
};

void attach(const c10::intrusive_ptr<c10d::ProcessGroup>& group) {
    const auto backend = c10::make_intrusive<Null>(group->getRank(), group->getSize());
    group->setBackend(at::kCPU, c10d::ProcessGroup::BackendType::CUSTOM, backend);
}

}  // namespace

TORCH_LIBRARY(null_backend, library) { library.def("attach", attach); }
