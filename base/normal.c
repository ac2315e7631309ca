/* normal.c - the normal distribution is cut into 65,536 equally likely cells. A table, the deck,
 * holds the middle of each cell, shuffled once. A run of values is a stretch of the deck from a
 * random start, so drawing one is as fast as copying. */
#include "base/normal.h"

#include <math.h>
#include <pthread.h>

#include "base/random.h"

enum { CELLS = 1 << 16 };

static float deck[CELLS + NORMAL_RUN]; /* the first NORMAL_RUN are repeated at the end */

/* Solves erf(t) = share by Newton's method, starting from a t that is just below the answer. */
static double inverse_erf(double share, double t)
{
    double step;

    do {
        step = (share - erf(t)) * exp(t * t) / M_2_SQRTPI;
        t += step;
    } while (step > 1e-4);
    return t;
}

/* Fills the deck with the middles of the cells, in a fixed random order. */
static void shuffle_deck(void)
{
    double t = 0;

    for (size_t i = 0; i < CELLS; i++) {
        size_t place = random_word(0, i) % (i + 1);

        if (i % 2 == 0)
            t = inverse_erf((double)(i + 1) / CELLS, t);
        deck[i] = deck[place];
        deck[place] = (float)(i % 2 ? -t * M_SQRT2 : t * M_SQRT2);
    }
    for (size_t i = 0; i < NORMAL_RUN; i++)
        deck[CELLS + i] = deck[i];
}

/* Derives one row's seed. The first call also builds the deck. */
static uint64_t row_seed(uint64_t seed, size_t row)
{
    static pthread_once_t shuffled = PTHREAD_ONCE_INIT;

    pthread_once(&shuffled, shuffle_deck);
    return random_word(random_word(seed, 0), row);
}

const float *normal_run(uint64_t seed, size_t row, size_t column)
{
    return deck + random_word(row_seed(seed, row), column) % CELLS;
}

void normal_row(uint64_t seed, size_t nth, size_t count, float *values)
{
    uint64_t own = row_seed(seed, nth), word = 0;

    for (size_t i = 0; i < count; i++, word /= CELLS) {
        if (i % 4 == 0)
            word = random_word(own, i);
        values[i] = deck[word % CELLS];
    }
}
