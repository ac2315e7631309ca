/* normal.h - seeded values from a normal distribution with deviation 1. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { NORMAL_RUN = 1024 };

/* NORMAL_RUN values that depend on the three arguments alone. They live as long as the program. Two
 * runs may overlap, which makes them good enough for random weights, but not for tokens. */
const float *normal_run(uint64_t seed, size_t row, size_t column);

/* The nth of a seed's rows, each value drawn by itself. */
void normal_row(uint64_t seed, size_t nth, size_t count, float *values);
