/* random.h - seeded random numbers, the same on every machine. Not for secrets. */
#pragma once

#include <stdint.h>

/* Word n of the SplitMix64 sequence that starts at seed. */
static inline uint64_t random_word(uint64_t seed, uint64_t n)
{
    uint64_t z = seed + (n + 1) * 0x9e3779b97f4a7c15U;

    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9U;
    z = (z ^ z >> 27) * 0x94d049bb133111ebU;
    return z ^ z >> 31;
}

struct random {
    uint64_t seed, drawn;
};

/* The generator's next number, uniform in [0, 1). */
static inline double random_uniform(struct random *random)
{
    return (double)(random_word(random->seed, random->drawn++) >> 11) * 0x1p-53;
}
