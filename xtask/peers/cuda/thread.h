// What the launcher and a kernel compiled for the host share. It includes no header, as NVRTC has none.
#pragma once

namespace model {

struct Index {
    unsigned x, y, z;
};

// One thread of a block.
struct Thread {
    Index thread, block, block_size, grid_size;
    unsigned number;
    // A word for each thread of the block, through which a warp shuffles.
    unsigned long long* exchange;
    // Waits for the lanes of `mask` in this warp, or with 0 for the block.
    void (*sync)(Thread*, unsigned mask);
};

struct Kernel {
    void (*run)(Thread*, void** parameters);
    // Ends with 0.
    const unsigned long* parameter_sizes;
    bool has_barriers;
};

// Rounds to nearest even in a format of 16 bits.
template <int FRACTION>
unsigned short narrow(double value) {
    constexpr int BIAS = (1 << (14 - FRACTION)) - 1, INFINITE = (2 * BIAS + 1) << FRACTION;
    if (value != value) return 0x7fff;
    const int sign = __builtin_signbit(value) ? 0x8000 : 0;
    value = __builtin_fabs(value);
    if (value >= __builtin_ldexp(1, BIAS + 1)) return sign | INFINITE;
    const int exponent = value < __builtin_ldexp(1, 1 - BIAS) ? 1 - BIAS : __builtin_ilogb(value);
    const int digits = __builtin_nearbyint(__builtin_ldexp(value, FRACTION - exponent));
    return sign | (((exponent + BIAS - 1) << FRACTION) + digits);
}

template <int FRACTION>
float widen(unsigned short bits) {
    constexpr int BIAS = (1 << (14 - FRACTION)) - 1, ONE = 1 << FRACTION;
    const int exponent = (bits & 0x7fff) >> FRACTION, digits = bits & (ONE - 1);
    const float size = exponent == 2 * BIAS + 1 ? (digits ? __builtin_nanf("") : __builtin_inff())
                       : exponent == 0          ? __builtin_ldexp(digits, 1 - BIAS - FRACTION)
                                                : __builtin_ldexp(ONE + digits, exponent - BIAS - FRACTION);
    return bits & 0x8000 ? -size : size;
}

constexpr int F16 = 10, BF16 = 7;

}  // namespace model
