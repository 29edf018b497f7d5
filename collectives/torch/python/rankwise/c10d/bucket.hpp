// A bucket of DDP's that is filled lazily, so that gradients can be summed where they lie.
//
// DDP scales each gradient into a bucket, sums that, and copies the result back. The copies cost more
// than the sum. A bucket therefore carries a dispatch key, by which it sees all operators on it, and only
// notes the first copy. The gradient then carries the key too. Any other use of either makes the copy
// first, so nobody can tell that it was put off.
//
// A step goes through four calls. `lazy.hpp` makes the first and the last, and `postponed.hpp` the others.
//   note_product      DDP's `view = gradient * factor`, for each parameter
//   is_noted_in_full  DDP's all-reduce, which then waits
//   take_summands     The end of the backward pass, where the sum starts
//   has_given         DDP's `gradient = view`, for each parameter
// Whatever else happens leads to `copy_in` or `settle`, and from there on the bucket is a plain tensor.
#pragma once

#include <pthread.h>

#include <cstring>
#include <map>
#include <mutex>
#include <set>

#include "accumulation.hpp"

namespace rankwise {

// PyTorch keeps this key for use from outside. Views inherit it.
inline constexpr c10::DispatchKey LAZY = c10::DispatchKey::DeferredInit;

inline bool is_lazy(const Tensor& tensor) { return tensor.key_set().has(LAZY); }

inline bool is_known_to_python(const Tensor& tensor) {
    return tensor.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj();
}

// It guards all buckets.
class BucketLock {
public:
    // Tensors may take the GIL as they go, so what holds some outlives the lock.
    template <typename T>
    static void discard(T spent) {
        innermost_->spent_.push_back(std::make_shared<T>(std::move(spent)));
    }

    BucketLock() : outer_(std::exchange(innermost_, this)) {}

    ~BucketLock() {
        innermost_ = outer_;
        if (outer_) discard(std::move(spent_));
    }

private:
    // A forked child may free buckets, and lacks the thread that held the lock.
    static std::recursive_mutex& make_mutex() {
        pthread_atfork([] { mutex_.lock(); }, [] { mutex_.unlock(); }, [] { std::construct_at(&mutex_); });
        return *new std::recursive_mutex;
    }

    static inline std::recursive_mutex& mutex_ = make_mutex();
    static inline thread_local BucketLock* innermost_ = nullptr;
    std::vector<std::shared_ptr<void>> spent_;
    const std::lock_guard<std::recursive_mutex> lock_{mutex_};
    BucketLock* const outer_;
};

// The sum that a bucket stands for: of `factor` times `parts`, as if these lay back to back.
struct Summands {
    std::vector<RwSpan> parts;
    double factor = 1;
    std::vector<c10::Storage> owners;
};

// It belongs to its tensor's storage. All methods need a `BucketLock`.
class Bucket {
public:
    // Makes a new tensor a bucket of `model`, and its last so far.
    static void adopt(const Tensor& tensor, int64_t model) {
        for (Bucket* it : all_) it->is_last_ &= it->model_ != model;
        c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
        auto* bucket = new Bucket(tensor, model);
        bucket->memory_ = storage.set_data_ptr({storage.mutable_data(), bucket, destroy, at::kCPU});
        all_.insert(bucket);
        Keys::set(*tensor.unsafeGetTensorImpl(), true);
    }

    // Makes the buckets of `model` plain tensors.
    static void retire(int64_t model) {
        for (Bucket* it : all_) {
            if (it->model_ != model) continue;
            it->settle();
            it->is_retired_ = true;
            auto tensor = it->tensor_.lock();
            if (tensor) Keys::set(*tensor, false);
            BucketLock::discard(std::move(tensor));
        }
    }

    // The bucket that `tensor` is a view of, or null.
    static Bucket* of(const Tensor& tensor) {
        if (!is_lazy(tensor) || !tensor.has_storage()) return nullptr;
        Bucket* bucket = tensor.storage().data_ptr().cast_context<Bucket>(destroy);
        return bucket && !bucket->is_retired_ ? bucket : nullptr;
    }

    // Makes the copies that anyone who reads or writes `tensor` could miss.
    static void prepare_for_use(const Tensor& tensor) {
        if (!is_lazy(tensor)) return;
        const BucketLock lock;
        if (Bucket* bucket = of(tensor)) return bucket->settle();
        Keys::set(*tensor.unsafeGetTensorImpl(), false);
        if (!tensor.has_storage()) return;
        for (Bucket* bucket : all_) {
            for (auto& [start, piece] : bucket->pieces_) {
                if (piece.storage && piece.storage.is_alias_of(tensor.storage())) bucket->copy_in(start, piece);
            }
        }
    }

    int64_t model() const { return model_; }

    bool is_last() const { return is_last_; }

    // In place of `view = gradient * factor`. False if that has to be done now.
    bool note_product(const Tensor& view, const Tensor& gradient, double factor, const Tensor& parameter) {
        if (!is_stretch(view) || !is_plain(gradient) || !is_laid_out_like(gradient, view)) return false;
        prepare_for_use(gradient);
        Piece& piece = renew(view);
        piece.factor = factor;
        // A NumPy view fixes the storage's size.
        const bool can_wait = view.nbytes() >= MIN_LAZY_BYTES && parameter.grad().is_same(gradient) &&
                              Arrival::has_no_alias(gradient) && gradient.storage().resizable() &&
                              gradient.storage().nbytes() == view.nbytes();
        if (!can_wait) {
            std::memcpy(view.mutable_data_ptr(), gradient.const_data_ptr(), view.nbytes());
            return true;
        }
        piece.parameter = parameter;
        piece.gradient = gradient;
        piece.storage = gradient.storage();
        piece.guard(true);
        return true;
    }

    // In place of `view = 0`, likewise.
    bool note_zeros(const Tensor& view) {
        if (!is_stretch(view)) return false;
        renew(view);
        std::memset(view.mutable_data_ptr(), 0, view.nbytes());
        return true;
    }

    // Before `gradient = view`. True if the gradient has those values already.
    bool has_given(const Tensor& view, const Tensor& gradient) {
        if (is_summed_ && is_stretch(view)) {
            const size_t start = start_of(view);
            const auto next = pieces_.lower_bound(start);
            const bool is_clear_before =
                next == pieces_.begin() || std::prev(next)->first + std::prev(next)->second.bytes <= start;
            if (is_clear_before && (next == pieces_.end() || next->first >= start + view.nbytes())) return false;
            if (is_clear_before && next->first == start && next->second.gradient.is_same(gradient) &&
                is_laid_out_like(gradient, view)) {
                gradient.unsafeGetTensorImpl()->bump_version();
                BucketLock::discard(std::move(next->second));
                pieces_.erase(next);
                return true;
            }
        }
        settle();
        return false;
    }

    // Whether `tensor` is all of it, and every piece of that has been noted, with one factor.
    bool is_noted_in_full(const Tensor& tensor) const {
        size_t end = 0;
        std::optional<double> factor;
        for (const auto& [start, piece] : pieces_) {
            if (start != std::exchange(end, start + piece.bytes)) return false;
            if (piece.factor && std::exchange(factor, piece.factor).value_or(*piece.factor) != *piece.factor)
                return false;
        }
        return factor && end == bytes_ && is_stretch(tensor) && tensor.nbytes() == bytes_;
    }

    // For a sum that starts now. It is made `in_gradients` only if DDP is about to overwrite those anyway.
    Summands take_summands(bool in_gradients) {
        Summands sum;
        const size_t width = c10::elementSize(dtype_);
        size_t end = 0;
        const auto add = [&](void* data, size_t until) {
            if (until > end) sum.parts.push_back({data, (until - std::exchange(end, until)) / width, element(dtype_)});
        };
        for (auto& [start, piece] : pieces_) {
            sum.factor = std::exchange(piece.factor, std::nullopt).value_or(sum.factor);
            if (!in_gradients || !piece.is_only_its_parameters()) copy_in(start, piece);
            if (!piece.storage) continue;
            piece.guard(false);
            add(at(end), start);
            add(piece.storage.mutable_data(), start + piece.bytes);
            sum.owners.push_back(piece.storage);
        }
        add(at(end), bytes_);
        std::erase_if(pieces_, [](const auto& it) { return !it.second.storage; });
        is_summed_ = true;
        return sum;
    }

private:
    // A shorter gradient is still in the cache, and is copied at once.
    static constexpr size_t MIN_LAZY_BYTES = 128 << 10;

    struct Keys : c10::TensorImpl {
        static void set(c10::TensorImpl& tensor, bool is_lazy) {
            c10::DispatchKeySet& keys = tensor.*&Keys::key_set_;
            keys = is_lazy ? keys.add(LAZY) : keys.remove(LAZY);
        }
    };

    // One parameter's stretch of the bucket.
    struct Piece {
        size_t bytes = 0;
        // What its values have yet to be multiplied by.
        std::optional<double> factor = {};
        // These are set while its values lie in the gradient, and not in the bucket.
        Tensor parameter = {}, gradient = {};
        c10::Storage storage = {};
        bool is_guarded = false;

        // While it is guarded, we see all operators on the gradient, and its memory cannot be freed.
        void guard(bool is_on) {
            if (std::exchange(is_guarded, is_on) == is_on) return;
            Keys::set(*gradient.unsafeGetTensorImpl(), is_on);
            storage.unsafeGetStorageImpl()->set_resizable(!is_on);
        }

        // Whether it is what DDP will write the result to, and no other tensor would see that early.
        bool is_only_its_parameters() const {
            return is_guarded && parameter.grad().is_same(gradient) && is_lazy(gradient) &&
                   gradient.storage().is_alias_of(storage) && storage.use_count() == 2;
        }
    };

    Bucket(const Tensor& tensor, int64_t model)
        : tensor_(tensor.getIntrusivePtr()), bytes_(tensor.nbytes()), dtype_(tensor.scalar_type()), model_(model) {}

    static void destroy(void* context) {
        const BucketLock lock;
        std::unique_ptr<Bucket> bucket(static_cast<Bucket*>(context));
        all_.erase(bucket.get());
        for (auto& [start, piece] : bucket->pieces_) let_go(piece);
        BucketLock::discard(std::move(bucket));
    }

    static bool is_plain(const Tensor& it) {
        return it.is_cpu() && it.layout() == at::kStrided && !it.is_nested() && !it.requires_grad() && !it.is_neg() &&
               !it._is_zerotensor() && !it.is_inference() && !it.unsafeGetTensorImpl()->is_python_dispatch();
    }

    static bool is_laid_out_like(const Tensor& one, const Tensor& other) {
        return one.dtype() == other.dtype() && one.sizes() == other.sizes() &&
               (one.strides() == other.strides() || (one.is_contiguous() && other.is_contiguous()));
    }

    static size_t start_of(const Tensor& view) { return view.storage_offset() * view.itemsize(); }

    static void let_go(Piece& piece) {
        if (!piece.storage) return;
        piece.guard(false);
        BucketLock::discard(std::exchange(piece, Piece{piece.bytes, piece.factor}));
    }

    bool is_stretch(const Tensor& view) const {
        return view.scalar_type() == dtype_ && view.numel() && view.is_non_overlapping_and_dense();
    }

    char* at(size_t start) const { return static_cast<char*>(memory_.get()) + start; }

    // The piece for a view that is being overwritten.
    Piece& renew(const Tensor& view) {
        // After a sum, only a backward pass that failed has left any.
        if (std::exchange(is_summed_, false)) BucketLock::discard(std::exchange(pieces_, {}));
        Piece& piece = pieces_[start_of(view)];
        let_go(piece);
        return piece = Piece{view.nbytes()};
    }

    void copy_in(size_t start, Piece& piece) {
        if (!piece.storage) return;
        // It may have shrunk since a backward pass that failed.
        std::memcpy(at(start), piece.storage.data(), std::min(piece.bytes, piece.storage.nbytes()));
        let_go(piece);
    }

    // Afterwards its memory holds its values.
    void settle() {
        const Unobserved unobserved;
        for (auto& [start, piece] : pieces_) {
            copy_in(start, piece);
            const int64_t count = piece.bytes / c10::elementSize(dtype_);
            if (piece.factor) at::from_blob(at(start), {count}, dtype_).mul_(*piece.factor);
        }
        pieces_.clear();
    }

    static inline std::set<Bucket*>& all_ = *new std::set<Bucket*>;
    c10::DataPtr memory_;
    const c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor_;
    const size_t bytes_;
    const at::ScalarType dtype_;
    const int64_t model_;
    // By their first byte.
    std::map<size_t, Piece> pieces_;
    bool is_last_ = true, is_retired_ = false, is_summed_ = false;
};

}  // namespace rankwise
