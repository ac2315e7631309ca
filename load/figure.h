/* figure.h - numbers and bars, as the text reports write them. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct figure {
    char text[32];
};

/* Writes a value with no exponent: 0.123, 1.23, 12.3, 123, 1234. NaN and infinity become "-". */
struct figure figure(double value);

/* Writes a latency and its unit, after ">=" if it is a lower bound. Infinity, the latency of a
 * request that was refused or that failed, becomes "never". */
struct figure latency_figure(double ms, bool is_lower_bound, const char *unit);

/* Prints text so many times. */
void repeat(const char *text, size_t times);
