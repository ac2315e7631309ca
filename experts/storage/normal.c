/* Sixteen random bits choose a sign and one of 32,768 equally likely cells of magnitude, and a
 * table gives the cell's middle. That is finer than bf16 except at both ends, near zero and in
 * the tail. There a value is placed within its cell by more random bits. */
#include "experts/storage/normal.h"

#include <math.h>
#include <pthread.h>

#include "base/compiler.h"
#include "base/half.h"
#include "base/per_cpu.h"
#include "base/random.h"

enum { CELLS = 1 << 15, END_CELLS = 8, DRAWS_PER_WORD = 4, BATCH = 128 };

static float middles[CELLS];

/* The magnitude below which this share of a standard normal lies, by Newton's method. */
static float magnitude_at(double share)
{
    double t = 0, step;

    do {
        step = (share - erf(t)) * exp(t * t) / M_2_SQRTPI;
        t += step;
    } while (step > 1e-5);
    return (float)(t * M_SQRT2);
}

static void tabulate_middles(void)
{
    for (int cell = 0; cell < CELLS; cell++)
        middles[cell] = magnitude_at((cell + 0.5) / CELLS);
}

static ALWAYS_INLINE uint32_t at_an_end(uint32_t bits)
{
    return (bits + END_CELLS) % CELLS < 2 * END_CELLS;
}

static ALWAYS_INLINE float with_sign(float magnitude, uint32_t bits)
{
    return f32_from_bits(f32_to_bits(magnitude) | bits / CELLS << 31);
}

/* Standard normals from the words of a row, beginning with one of them. */
static ALWAYS_INLINE void draw_batch(uint64_t row_seed, size_t first_word, float values[BATCH])
{
    union {
        uint64_t words[BATCH / DRAWS_PER_WORD];
        uint16_t draws[BATCH];
    } bits;
    uint32_t ends = 0;

#pragma omp simd
    for (size_t w = 0; w < COUNT_OF(bits.words); w++)
        bits.words[w] = random_word(row_seed, first_word + w);
#pragma GCC unroll 16
    for (size_t i = 0; i < BATCH; i++) /* volatile, since gathering into vectors is slower */
        values[i] = ((const volatile float *)middles)[bits.draws[i] % CELLS];
    for (size_t i = 0; i < BATCH; i++)
        ends |= at_an_end(bits.draws[i]);
    for (size_t i = 0; ends && i < BATCH; i++) {
        if (at_an_end(bits.draws[i])) {
            uint16_t more =
                (uint16_t)random_word(bits.words[i / DRAWS_PER_WORD], i % DRAWS_PER_WORD);
            values[i] = magnitude_at((bits.draws[i] % CELLS + (more + 0.5) / 65536) / CELLS);
        }
    }
    for (size_t i = 0; i < BATCH; i++)
        values[i] = with_sign(values[i], bits.draws[i]);
}

PER_CPU void normal_values(uint64_t seed, size_t row, size_t first, size_t count, float deviation,
                           bool as_bf16, void *values)
{
    static pthread_once_t tabulated = PTHREAD_ONCE_INIT;
    const uint64_t row_seed = random_word(random_word(seed, 0), row);
    uint16_t *halves = values;
    float *floats = values, batch[BATCH];

    pthread_once(&tabulated, tabulate_middles);
    for (size_t at = 0; at < count; at += BATCH) {
        size_t wanted = min_size(BATCH, count - at);

        draw_batch(row_seed, (first + at) / DRAWS_PER_WORD, batch);
#pragma omp simd
        for (size_t i = 0; i < (as_bf16 ? wanted : 0); i++)
            halves[at + i] = f32_to_bf16(deviation * batch[i]);
#pragma omp simd
        for (size_t i = 0; i < (as_bf16 ? 0 : wanted); i++)
            floats[at + i] = deviation * batch[i];
    }
}
