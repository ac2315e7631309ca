/* synthetic.h - seeded random matrices in any format, beside the values that they stand for. */
#pragma once

#include "experts/formats/matrix.h"
#include "experts/moed.h"

/* Uniform in [0, 1), from a fixed seed. */
double random_unit(void);
unsigned random_below(unsigned limit);

/* Roughly normal, with deviation 1. */
float random_bell(void);

struct synthetic {
    struct matrix matrix;
    double *values; /* [rows][cols], worked out from each format's definition */
};

/* Values are of the order of 1 / sqrt(cols). */
struct synthetic synthetic_create(enum format_id format, size_t rows, size_t cols, unsigned group);

/* Likewise, but each step of integer codes is all of the lowest code, or all of the highest. */
struct synthetic synthetic_create_extreme(enum format_id format, size_t rows, size_t cols,
                                          unsigned group);

/* One step of one panel of fp8, with scales of 1, that holds every finite code. */
struct synthetic synthetic_create_every_e4m3(void);

void synthetic_destroy(struct synthetic *synthetic);

/* y[rows] = values * x[cols] */
void synthetic_multiply(const struct synthetic *synthetic, const double *x, double *y);

/* The activation's function alone, by its definition. */
double activation_value(struct moed_activation a, double x);

/* The L2 norm of the difference, over that of expected. */
double relative_error(const float *actual, const double *expected, size_t count);
