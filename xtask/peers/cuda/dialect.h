// CUDA C's keywords and intrinsics, for a host compiler.
#include "thread.h"

#define __CUDA_ARCH__ 900
#define __global__
#define __noinline__
#define __device__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static thread_local

static thread_local model::Thread* model_thread;
#define threadIdx model_thread->thread
#define blockIdx model_thread->block
#define blockDim model_thread->block_size
#define gridDim model_thread->grid_size

struct __align__(8) uint2 { unsigned x, y; };
struct __align__(16) uint4 { unsigned x, y, z, w; };
struct __align__(16) float4 { float x, y, z, w; };

namespace model {

static void synchronize_threads(unsigned mask) {
    Thread* const self = model_thread;
    self->sync(self, mask);
    model_thread = self;
}

template <class T>
static T shuffle(unsigned mask, T value, unsigned source) {
    Thread* const self = model_thread;
    __builtin_memcpy(self->exchange + self->number, &value, sizeof value);
    synchronize_threads(mask);
    __builtin_memcpy(&value, self->exchange + (self->number & ~31u) + source, sizeof value);
    synchronize_threads(mask);
    return value;
}

template <auto kernel, class = decltype(kernel)>
struct Entry;

template <auto kernel, class... Parameter>
struct Entry<kernel, void (*)(Parameter...)> {
    static constexpr unsigned long SIZES[] = {sizeof(Parameter)..., 0};

    template <unsigned long... at>
    static void call(Thread* thread, void** parameters) {
        model_thread = thread;
        kernel(*static_cast<Parameter*>(parameters[at])...);
    }

    static constexpr auto RUN = &call<__integer_pack(sizeof...(Parameter))...>;
};

// Inline PTX, by the instruction's name.
inline unsigned short cvt_rn_f16_f32(float x) { return narrow<F16>(x); }
inline unsigned short cvt_rn_f16_f64(double x) { return narrow<F16>(x); }
inline unsigned short cvt_rn_bf16_f32(float x) { return narrow<BF16>(x); }
inline float cvt_f32_f16(unsigned short x) { return widen<F16>(x); }

}  // namespace model

inline void __syncthreads() { model::synchronize_threads(0); }
inline void __syncwarp(unsigned mask = ~0u) { model::synchronize_threads(mask); }

template <class T>
T __shfl_sync(unsigned mask, T value, unsigned source, unsigned width = 32) {
    return model::shuffle(mask, value, (model_thread->number % 32 & -width) + source % width);
}

template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned delta, unsigned width = 32) {
    const unsigned lane = model_thread->number % 32;
    return model::shuffle(mask, value, lane % width + delta < width ? lane + delta : lane);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, unsigned bits, unsigned width = 32) {
    const unsigned lane = model_thread->number % 32;
    return model::shuffle(mask, value, (lane ^ bits) / width <= lane / width ? lane ^ bits : lane);
}

template <class T>
T __ldg(const T* address) { return *address; }

#define MODEL_BITS(name, To, From) \
    inline To name(From x) { return __builtin_bit_cast(To, x); }
MODEL_BITS(__float_as_uint, unsigned, float)
MODEL_BITS(__float_as_int, int, float)
MODEL_BITS(__uint_as_float, float, unsigned)
MODEL_BITS(__int_as_float, float, int)
MODEL_BITS(__double_as_longlong, long long, double)
MODEL_BITS(__longlong_as_double, double, long long)

#define MODEL_ARITHMETIC(T, prefix, suffix, fused)                                \
    inline T prefix##add_rn(T a, T b) { return a + b; }                           \
    inline T prefix##sub_rn(T a, T b) { return a - b; }                           \
    inline T prefix##mul_rn(T a, T b) { return a * b; }                           \
    inline T prefix##div_rn(T a, T b) { return a / b; }                           \
    inline T prefix##sqrt_rn(T a) { return __builtin_sqrt##suffix(a); }           \
    inline T fused(T a, T b, T c) { return __builtin_fma##suffix(a, b, c); }      \
    static T fma##suffix(T a, T b, T c) { return fused(a, b, c); }                \
    static T sqrt##suffix(T a) { return __builtin_sqrt##suffix(a); }              \
    static T fabs##suffix(T a) { return __builtin_fabs##suffix(a); }              \
    static T floor##suffix(T a) { return __builtin_floor##suffix(a); }            \
    static T ceil##suffix(T a) { return __builtin_ceil##suffix(a); }              \
    static T trunc##suffix(T a) { return __builtin_trunc##suffix(a); }            \
    static T rint##suffix(T a) { return __builtin_rint##suffix(a); }              \
    static T fmod##suffix(T a, T b) { return __builtin_fmod##suffix(a, b); }      \
    static T copysign##suffix(T a, T b) { return __builtin_copysign##suffix(a, b); }
namespace model::math {
MODEL_ARITHMETIC(float, __f, f, __fmaf_rn)
MODEL_ARITHMETIC(double, __d, , __fma_rn)
}  // namespace model::math
using namespace model::math;

inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) { return (unsigned __int128)a * b >> 64; }
template <class T>
T min(T a, T b) { return b < a ? b : a; }
template <class T>
T max(T a, T b) { return a < b ? b : a; }
