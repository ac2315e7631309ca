/* synthetic.h - seeded random matrices in any format, beside the values that they stand for. */
#pragma once

#include "experts/formats/matrix.h"
#include "experts/moed.h"
#include "experts/storage/step.h"

/* Uniform in [0, 1). The seed is fixed, so every run of a program draws the same numbers. */
double random_unit(void);

/* A uniform integer from 0 to limit - 1. */
unsigned random_below(unsigned limit);

/* Normally distributed, with mean 0 and standard deviation 1. */
float random_bell(void);

/* The value of a finite small float, whose bits are a sign, an exponent and a fraction. */
double minifloat(unsigned bits, int exponent_bits, int fraction_bits);

/* y[rows] = matrix[rows][cols] * x[cols] */
void multiply_doubles(const double *matrix, size_t rows, size_t cols, const double *x, double *y);

/* The value of weight i in row r of a quantized step, by format.h's formula. */
double step_weight(const struct format *f, const struct step *step, size_t r, size_t i);

struct synthetic {
    struct matrix matrix;
    double *values; /* [rows][cols], worked out from each format's definition */
};

/* Makes a packed matrix of random weights of the order of 1 / sqrt(cols). group is the number of
 * inputs that share a scale, in a format that lets each matrix choose. */
struct synthetic synthetic_create(enum format_id format, size_t rows, size_t cols, unsigned group);

/* Like synthetic_create, but the 32 integer codes that a row has in one step are all the lowest
 * code or all the highest. A kernel's integer sums then reach their largest size. */
struct synthetic synthetic_create_extreme(enum format_id format, size_t rows, size_t cols,
                                          unsigned group);

/* Makes a 32 x 32 fp8 matrix with scales of 1, which holds every finite code. */
struct synthetic synthetic_create_every_e4m3(void);

void synthetic_destroy(struct synthetic *synthetic);

/* y[rows] = values * x[cols] */
void synthetic_multiply(const struct synthetic *synthetic, const double *x, double *y);

/* Applies a.function to x, by its textbook definition. a.limit and a.up_offset are not used. */
double activation_value(struct moed_activation a, double x);

/* The L2 norm of actual - expected, divided by the L2 norm of expected. */
double relative_error(const float *actual, const double *expected, size_t count);
