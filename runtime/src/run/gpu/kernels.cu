// The runtime's kernels that are not fused expressions. Each thread takes every nth piece of work.

typedef unsigned char u8;
typedef unsigned long long u64;
struct alignas(16) u128 { u64 low, high; };

// The threads of every block.
constexpr int BLOCK = 256;

#define FOR_EACH(at, count) \
    for (u64 at = (u64)blockIdx.x * blockDim.x + threadIdx.x; at < (count); at += (u64)gridDim.x * blockDim.x)

// Moves `rows` rows of `width` units, each to or from its index in a table of `count` rows.
struct Indexed {
    void* target;
    const void *source, *indices;
    // The size of an index in bytes, which is negative if it is signed.
    long long index_size;
    u64 rows, width, count;

    // A negative index becomes huge.
    __device__ u64 index(u64 row) const {
        switch (index_size) {
            case -1: return (u64)((const signed char*)indices)[row];
            case -2: return (u64)((const short*)indices)[row];
            case -4: return (u64)((const int*)indices)[row];
            case 1: return ((const u8*)indices)[row];
            case 2: return ((const unsigned short*)indices)[row];
            case 4: return ((const unsigned*)indices)[row];
            default: return ((const u64*)indices)[row];
        }
    }
};

// The table of row r starts r * `step` rows into the source.
template <typename T>
__device__ void gather(const Indexed& it, u64 step) {
    FOR_EACH(at, it.rows * it.width) {
        const u64 row = at / it.width, column = at - row * it.width, index = it.index(row);
        T unit = T();
        if (index < it.count) unit = ((const T*)it.source)[(row * step + index) * it.width + column];
        ((T*)it.target)[at] = unit;
    }
}

extern "C" __global__ void gather_1(Indexed it, u64 step) { gather<u8>(it, step); }
extern "C" __global__ void gather_2(Indexed it, u64 step) { gather<unsigned short>(it, step); }
extern "C" __global__ void gather_4(Indexed it, u64 step) { gather<unsigned>(it, step); }
extern "C" __global__ void gather_8(Indexed it, u64 step) { gather<u64>(it, step); }
extern "C" __global__ void gather_16(Indexed it, u64 step) { gather<u128>(it, step); }

// Adds the rows to the table in their order: no atomics, and the CPU's bits. A block owns BLOCK
// columns of the table's rows that are congruent modulo `groups`, a power of two. Its threads look
// at BLOCK indices at a time, and mark those that are the block's, to be skipped eight at once.
template <typename T>
__device__ void scatter(const Indexed& it, u64 groups) {
    __shared__ u64 indices[BLOCK], marks[BLOCK / 8];
    const u64 strips = (it.width + BLOCK - 1) / BLOCK;
    for (u64 part = blockIdx.x; part < groups * strips; part += gridDim.x) {
        const u64 group = part / strips, column = part % strips * BLOCK + threadIdx.x;
        for (u64 first = 0; first < it.rows; first += BLOCK) {
            const u64 index = first + threadIdx.x < it.rows ? it.index(first + threadIdx.x) : it.count;
            indices[threadIdx.x] = index;
            ((u8*)marks)[threadIdx.x] = index < it.count && (index & (groups - 1)) == group;
            __syncthreads();
            for (int word = 0; word < BLOCK / 8 && column < it.width; word++) {
                int at = word * 8;
                for (u64 left = marks[word]; left; left >>= 8, at++) {
                    if (!(left & 1)) continue;
                    ((T*)it.target)[indices[at] * it.width + column] += ((const T*)it.source)[(first + at) * it.width + column];
                }
            }
            __syncthreads();
        }
    }
}

extern "C" __global__ void scatter_f32(Indexed it, u64 groups) { scatter<float>(it, groups); }
extern "C" __global__ void scatter_f64(Indexed it, u64 groups) { scatter<double>(it, groups); }

extern "C" __global__ void positions(u64* target, u64 count) {
    FOR_EACH(at, count) target[at] = at;
}

// From `count` 4-bit values to bytes. `sign` is 0xF0 if they are signed, and otherwise 0.
extern "C" __global__ void unpack(u8* target, const u8* source, u64 count, int sign) {
    FOR_EACH(at, count) {
        const int half = source[at / 2] >> (at % 2 * 4) & 15;
        target[at] = (u8)(half > 7 ? half | sign : half);
    }
}

extern "C" __global__ void pack(u8* target, const u8* source, u64 count) {
    FOR_EACH(at, (count + 1) / 2) {
        const int high = 2 * at + 1 < count ? source[2 * at + 1] : 0;
        target[at] = (u8)((source[2 * at] & 15) | high << 4);
    }
}
