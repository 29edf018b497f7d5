// cuBLAS's general matrix products, in column-major order.
#include <library_types.h>

#include <algorithm>

#include "thread.h"
#include "model.h"

namespace {

enum Status { SUCCESS = 0, NOT_INITIALIZED = 1, INVALID_VALUE = 7, EXECUTION_FAILED = 13, NOT_SUPPORTED = 15 };
enum Compute { F32 = 68, F32_PEDANTIC = 69, F64 = 70, F64_PEDANTIC = 71 };

struct Handle {
    int device;
    CUstream stream;
};

size_t size_of(cudaDataType type) { return type == CUDA_R_64F ? 8 : type == CUDA_R_32F ? 4 : 2; }

struct Matrix {
    const void* start;
    cudaDataType type;
    long long rows, columns, leading, batch_stride;

    bool is_valid() const { return rows >= 0 && columns >= 0 && leading >= std::max(1ll, rows) && (uintptr_t)start % size_of(type) == 0; }

    char* reach(long long batch) const {
        const size_t span = rows && columns ? leading * (columns - 1) + rows : 0;
        return model::reach_or_die((char*)start + batch * batch_stride * size_of(type), span * size_of(type), "a product");
    }

    double get(const char* bytes, long long row, long long column) const {
        const long long at = row + column * leading;
        switch (type) {
            case CUDA_R_64F: return ((const double*)bytes)[at];
            case CUDA_R_32F: return ((const float*)bytes)[at];
            case CUDA_R_16F: return model::widen<model::F16>(((const uint16_t*)bytes)[at]);
            default: return model::widen<model::BF16>(((const uint16_t*)bytes)[at]);
        }
    }

    void set(char* bytes, long long row, long long column, double value) const {
        const long long at = row + column * leading;
        switch (type) {
            case CUDA_R_64F: ((double*)bytes)[at] = value; break;
            case CUDA_R_32F: ((float*)bytes)[at] = value; break;
            case CUDA_R_16F: ((uint16_t*)bytes)[at] = model::narrow<model::F16>(float(value)); break;
            default: ((uint16_t*)bytes)[at] = model::narrow<model::BF16>(float(value));
        }
    }
};

bool is_current(const Handle* handle) {
    int device;
    return model::current_device(&device) == CUDA_SUCCESS && device == handle->device;
}

}  // namespace

extern "C" {

Status cublasCreate_v2(Handle** handle) {
    int device;
    if (model::current_device(&device) != CUDA_SUCCESS) return NOT_INITIALIZED;
    return *handle = new Handle{device, nullptr}, SUCCESS;
}

Status cublasDestroy_v2(Handle* handle) {
    if (!is_current(handle)) model::misuse("a cuBLAS handle is destroyed without its context");
    model::synchronize_device(handle->device);
    return delete handle, SUCCESS;
}

Status cublasSetStream_v2(Handle* handle, CUstream stream) { return handle->stream = stream, SUCCESS; }
Status cublasSetMathMode(Handle*, int) { return SUCCESS; }
Status cublasGetProperty(libraryPropertyType type, int* value) { return *value = type == MAJOR_VERSION ? 13 : 0, SUCCESS; }

const char* cublasGetStatusString(Status status) {
    return status == INVALID_VALUE ? "invalid value" : status == NOT_SUPPORTED ? "not supported" : "failed";
}

Status cublasGemmStridedBatchedEx(Handle* handle, int turn_a, int turn_b, int m, int n, int k, const void* alpha,
                                  const void* a_start, cudaDataType a_type, int a_leading, long long a_stride,
                                  const void* b_start, cudaDataType b_type, int b_leading, long long b_stride,
                                  const void* beta, void* c_start, cudaDataType c_type, int c_leading,
                                  long long c_stride, int batches, Compute compute, int) {
    const Matrix a{a_start, a_type, turn_a ? k : m, turn_a ? m : k, a_leading, a_stride};
    const Matrix b{b_start, b_type, turn_b ? n : k, turn_b ? k : n, b_leading, b_stride};
    const Matrix c{c_start, c_type, m, n, c_leading, c_stride};
    if (!a.is_valid() || !b.is_valid() || !c.is_valid() || batches < 0) return INVALID_VALUE;
    const bool is_double = compute == F64 || compute == F64_PEDANTIC;
    const bool is_single = compute == F32 || compute == F32_PEDANTIC;
    const bool is_narrow = a_type == CUDA_R_16F || a_type == CUDA_R_16BF;
    const bool fits = is_double ? a_type == CUDA_R_64F : is_single && (is_narrow || a_type == CUDA_R_32F);
    if (!fits || a_type != b_type || (c_type != a_type && !(is_narrow && c_type == CUDA_R_32F))) return NOT_SUPPORTED;
    if (!is_current(handle)) return EXECUTION_FAILED;

    const auto scalar = [&](const void* it) { return is_double ? *(const double*)it : *(const float*)it; };
    const CUresult queued = model::submit(handle->stream, [=, scale = scalar(alpha), keep = scalar(beta)] {
        for (int batch = 0; batch < batches; batch++) {
            char *left = a.reach(batch), *right = b.reach(batch), *out = c.reach(batch);
            for (long long at = 0; at < 1ll * m * n; at++) {
                const int row = at % m, column = at / m;
                double sum = 0;
                for (int inner = 0; inner < k; inner++) {
                    sum += (turn_a ? a.get(left, inner, row) : a.get(left, row, inner)) *
                           (turn_b ? b.get(right, column, inner) : b.get(right, inner, column));
                }
                c.set(out, row, column, scale * sum + (keep ? keep * c.get(out, row, column) : 0));
            }
        }
    });
    return queued == CUDA_SUCCESS ? SUCCESS : EXECUTION_FAILED;
}
}
