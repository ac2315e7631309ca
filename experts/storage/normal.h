/* normal.h - seeded weights from a normal distribution, for models that have no files. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Some of a row's values as f32 or bf16, from a column that is a multiple of 4. Each depends on the
 * seed, its row and its column alone. */
void normal_values(uint64_t seed, size_t row, size_t first, size_t count, float deviation,
                   bool as_bf16, void *values);

static inline void normal_row(uint64_t seed, size_t row, float deviation, size_t count,
                              float *values)
{
    normal_values(seed, row, 0, count, deviation, false, values);
}
