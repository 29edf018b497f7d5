/* Times a * b + c as a plain loop, as `rankwise bench fusion` times our kernel.
 *
 * usage: mul_add ELEMENTS
 */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { BATCHES = 7 };
static const double BATCH_SECONDS = 0.03;

__attribute__((noinline)) static void mul_add(const float *restrict a, const float *restrict b,
                                              const float *restrict c, float *restrict out,
                                              size_t count) {
    for (size_t i = 0; i < count; i++) out[i] = a[i] * b[i] + c[i];
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static double batch(float **tensors, size_t count, long calls) {
    double start = now();
    for (long call = 0; call < calls; call++) {
        mul_add(tensors[0], tensors[1], tensors[2], tensors[3], count);
        __asm__ volatile("" : : "r"(tensors[3]) : "memory"); /* The result counts as used. */
    }
    return (now() - start) / calls;
}

static int compare(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int argc, char **argv) {
    size_t count = argc == 2 ? strtoull(argv[1], NULL, 10) : 0;
    if (count == 0) return 2;
    float *tensors[4];
    for (int tensor = 0; tensor < 4; tensor++) {
        if (posix_memalign((void **)&tensors[tensor], 64, count * sizeof(float))) return 1;
        for (size_t i = 0; i < count; i++) tensors[tensor][i] = (float)drand48();
    }
    long calls = 2 + (long)(BATCH_SECONDS / batch(tensors, count, 2));
    double seconds[BATCHES];
    for (int index = 0; index < BATCHES; index++) seconds[index] = batch(tensors, count, calls);
    qsort(seconds, BATCHES, sizeof *seconds, compare);
    printf("{\"median_us\": %.1f}\n", seconds[BATCHES / 2] * 1e6);
    return 0;
}
