/* Sixteen random bits choose a sign and one of 32,768 equally likely cells of magnitude, and a
 * table gives the cell's middle. That is finer than bf16 except at both ends, near zero and in
 * the tail. There a value is placed within its cell by more random bits. */
#include "experts/storage/normal.h"

#include <math.h>
#include <pthread.h>

#include "base/compiler.h"
#include "base/half.h"
#include "base/random.h"

enum { CELLS = 1 << 15, END_CELLS = 8, DRAWS_PER_WORD = 4 };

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

static ALWAYS_INLINE float draw(uint64_t word, unsigned n)
{
    uint32_t bits = (uint16_t)(word >> 16 * n), cell = bits % CELLS;
    float magnitude = middles[cell];

    if (__builtin_expect((cell + END_CELLS) % CELLS < 2 * END_CELLS, 0))
        magnitude = magnitude_at((cell + ((uint16_t)random_word(word, n) + 0.5) / 65536) / CELLS);
    return f32_from_bits(f32_to_bits(magnitude) | bits / CELLS << 31);
}

void normal_row(uint64_t seed, size_t row, float deviation, size_t count, float *values)
{
    static pthread_once_t tabulated = PTHREAD_ONCE_INIT;
    uint64_t row_seed = random_word(random_word(seed, 0), row);
    size_t words = count / DRAWS_PER_WORD;

    pthread_once(&tabulated, tabulate_middles);
    for (size_t w = 0; w < words; w++) {
        uint64_t word = random_word(row_seed, w);
#pragma GCC unroll 4
        for (unsigned n = 0; n < DRAWS_PER_WORD; n++)
            *values++ = deviation * draw(word, n);
    }
    for (unsigned n = 0; n < count % DRAWS_PER_WORD; n++)
        *values++ = deviation * draw(random_word(row_seed, words), n);
}
