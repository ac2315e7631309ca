/* shape.h - the lengths of an array, and places in it. */
#pragma once

#include <stdbool.h>
#include <string.h>

enum { MAX_RANK = 8 };

struct shape {
    size_t rank;
    size_t lengths[MAX_RANK];
};

/* The product of a shape's first `dimensions` lengths; SIZE_MAX if that overflows. */
size_t shape_product(const struct shape *shape, size_t dimensions);

/* The number of values in an array of this shape; SIZE_MAX if that overflows. */
static inline size_t shape_values(const struct shape *shape)
{
    return shape_product(shape, shape->rank);
}

static inline bool same_shape(struct shape a, struct shape b)
{
    return a.rank == b.rank && memcmp(a.lengths, b.lengths, a.rank * sizeof *a.lengths) == 0;
}

/* These two need a rank of at least 1. */
static inline size_t last_length(const struct shape *shape)
{
    return shape->lengths[shape->rank - 1];
}

static inline struct shape with_last_length(struct shape shape, size_t length)
{
    shape.lengths[shape.rank - 1] = length;
    return shape;
}

/* How many nested lists begin at the nth value, and so end just before it. No length may be 0. */
size_t shape_lists_at(const struct shape *shape, size_t nth);

/* Where the nth value in row-major order lies in column-major order. */
size_t shape_column_major(const struct shape *shape, size_t nth);

struct shape_text {
    char text[MAX_RANK * 24];
};

/* The lengths as text, such as "2, 3, 8". */
struct shape_text shape_text(const struct shape *shape);

/* The indexes of the nth value in row-major order, as text such as "[1][0][7]". */
struct shape_text shape_place(const struct shape *shape, size_t nth);
