/* normal.h - seeded weights from a normal distribution, for models that have no files. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* The first count values of a row. Each depends on the seed, its row and its column alone. */
void normal_row(uint64_t seed, size_t row, float deviation, size_t count, float *values);
