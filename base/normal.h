/* normal.h - seeded values from a normal distribution with deviation 1. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { NORMAL_RUN = 1024 };

/* Points to NORMAL_RUN values that depend only on the three arguments, and are never freed. Two
 * runs may share values, so they are good enough for random weights, but not for tokens. */
const float *normal_run(uint64_t seed, size_t row, size_t column);

/* Fills values with row number nth for this seed. Each value is drawn independently. */
void normal_row(uint64_t seed, size_t nth, size_t count, float *values);
