// Tensors as spans of memory.
#pragma once

#include <ATen/ATen.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <algorithm>
#include <array>

#include "api.hpp"

namespace rankwise {

using at::Tensor;
using Tensors = std::vector<Tensor>;

// While it lives, this thread's operators are not seen by autograd, tracers or the user's modes.
struct Unobserved {
    c10::impl::ForceDispatchKeyGuard guard{
        c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
        c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset | c10::python_ks};
};

inline std::string name(at::ScalarType dtype) { return c10::str("torch.", c10::getDtypeNames(dtype).first); }

// The library's code for a dtype, if it has one of that name.
inline std::optional<uint8_t> code_of(at::ScalarType dtype) {
    static const auto codes = [] {
        std::array<std::optional<uint8_t>, c10::NumScalarTypes> all;
        for (size_t index = 0; index < all.size(); ++index) {
            try {
                const int32_t code = api->dtype(bytes(c10::getDtypeNames(at::ScalarType(index)).first));
                if (code >= 0) all[index] = code;
            } catch (const std::exception&) {
                // PyTorch has no name for this number.
            }
        }
        return all;
    }();
    return codes[size_t(dtype)];
}

// Other tiny floats, packed integers and raw bits travel as unsigned integers, and cannot be reduced.
inline bool is_opaque(at::ScalarType dtype) {
    return !code_of(dtype) && (dtype == at::kBits16 || (c10::elementSize(dtype) == 1 && !c10::isQIntType(dtype)));
}

inline void check_reducible(at::ScalarType dtype) {
    if (is_opaque(dtype)) refuse(name(dtype), " can be moved, but not reduced");
}

// A complex number is two of these.
inline uint8_t element(at::ScalarType dtype) {
    if (const auto code = code_of(c10::toRealValueType(dtype))) return *code;
    if (is_opaque(dtype)) return *code_of(dtype == at::kBits16 ? at::kUInt16 : at::kByte);
    refuse("rankwise takes no tensors of ", name(dtype));
}

// `torch.distributed` passes most complex tensors on as `view_as_real`, whose results get this mark.
// The view's base would not tell: inference tensors have none, and that of a complex view may be real.
struct RealView : c10::BackendMeta {};

inline Tensor mark_as_complex(Tensor real) {
    real.unsafeGetTensorImpl()->set_backend_meta(c10::make_intrusive<RealView>());
    return real;
}

// Whether it is complex, or the real view of a tensor that is.
inline bool holds_complex(const Tensor& tensor) {
    return tensor.is_complex() || dynamic_cast<const RealView*>(tensor.unsafeGetTensorImpl()->get_backend_meta());
}

// The code for pairs of its real numbers, if it holds complex ones and the library has such.
inline std::optional<uint8_t> complex_code(const Tensor& tensor) {
    const at::ScalarType real = c10::toRealValueType(tensor.scalar_type());
    const bool is_part = real == at::kHalf || real == at::kFloat || real == at::kDouble;
    return is_part && holds_complex(tensor) ? code_of(c10::toComplexType(real)) : std::nullopt;
}

// How many real numbers it holds.
inline size_t length(const Tensor& tensor) { return tensor.numel() * (tensor.is_complex() ? 2 : 1); }

// Whether its memory holds just its values, in order.
inline bool is_flat(const Tensor& tensor) { return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg(); }

inline void check_dense(const Tensor& tensor) {
    if (tensor.layout() != at::kStrided || tensor.is_nested()) {
        refuse("the layout is ", tensor.layout(), "; only all_reduce takes sparse (COO) tensors");
    }
    if (tensor.unsafeGetTensorImpl()->is_python_dispatch() && tensor.numel() && !tensor.storage().data()) {
        refuse("rankwise cannot reach the data of this subclass of Tensor");
    }
    element(tensor.scalar_type());
    const size_t needed =
        at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
    if (tensor.numel() && needed > tensor.storage().nbytes()) refuse("the tensor's storage has been freed or shrunk");
}

inline void check_unexpanded(const Tensor& output) {
    for (int64_t axis = 0; axis < output.dim() && output.numel(); ++axis) {
        if (output.size(axis) > 1 && output.stride(axis) == 0) {
            refuse("an expanded tensor cannot be an output: its elements share memory");
        }
    }
}

// The memory and shape that it has now, even if the program assigns to its `data` meanwhile.
inline Tensor snapshot(const Tensor& tensor) {
    const Unobserved unobserved;
    return tensor.alias();
}

inline const char* begin_of(const Tensor& flat) { return static_cast<const char*>(flat.const_data_ptr()); }

inline const char* end_of(const Tensor& flat) { return begin_of(flat) + flat.nbytes(); }

// Whether a flat output shares memory with a flat input, or with another output.
inline bool overlap(at::TensorList outputs, at::TensorList inputs) {
    c10::SmallVector<std::tuple<const char*, const char*, bool>, 4> ranges;
    for (const bool is_output : {true, false}) {
        for (const Tensor& tensor : is_output ? outputs : inputs) {
            if (tensor.numel() && is_flat(tensor)) ranges.emplace_back(begin_of(tensor), end_of(tensor), is_output);
        }
    }
    std::sort(ranges.begin(), ranges.end());
    const char *written_to = nullptr, *used_to = nullptr;
    for (const auto& [begin, end, is_output] : ranges) {
        if (begin < (is_output ? used_to : written_to)) return true;
        used_to = std::max(used_to, end);
        if (is_output) written_to = end;
    }
    return false;
}

// Whether they lie back to back in one storage.
inline bool are_joined(at::TensorList tensors) {
    const auto is_apart = [](const Tensor& a, const Tensor& b) {
        return !a.is_alias_of(b) || end_of(a) != begin_of(b);
    };
    return std::all_of(tensors.begin(), tensors.end(), [](const Tensor& it) { return it.numel() && is_flat(it); }) &&
           std::adjacent_find(tensors.begin(), tensors.end(), is_apart) == tensors.end();
}

}  // namespace rankwise
