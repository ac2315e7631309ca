/* strip.h - consecutive rows of a stored matrix, in memory: read, checked, and then handed out
 * one at a time as steps or as floats. */
#pragma once

#include "base/error.h"
#include "experts/storage/stored.h"

struct strip {
    const struct stored *stored;
    size_t first_row; /* rows are always numbered as in the whole matrix */
    uint8_t *values;  /* the rows, back to back, as stored */
    void *stored_scales;
    float *scales;
    uint32_t *zeros;
    struct quant_step *steps; /* room for one row */
    float *floats;            /* likewise */
};

/* The memory that a strip of so many rows needs; a multiple of CACHE_LINE. */
size_t strip_bytes(const struct stored *stored, size_t rows);

/* Reads or draws the rows into memory, which the strip borrows. */
MUST_CHECK enum status strip_read(struct strip *strip, const struct stored *stored,
                                  size_t first_row, size_t rows, void *memory, struct error *err);

/* A row's stored bytes. */
const uint8_t *strip_row(const struct strip *strip, size_t row);

/* A row as steps of the format that stored_shape gives, which must be one with a scale. */
MUST_CHECK enum status strip_steps(const struct strip *strip, size_t row, struct quant_step *steps,
                                   struct error *err);

/* Leaves a row in strip->floats, padded with zeros to a whole step. */
MUST_CHECK enum status strip_floats(const struct strip *strip, size_t row, struct error *err);
