/* histogram.h - counts of latencies, in a fixed amount of memory however long a run lasts. */
#pragma once

#include <stdint.h>

/* A latency falls in one of 1,024 equal buckets between two powers of two, so a bucket is at most
 * 0.1% wide. The 40 powers of two reach from 2^-10 ms (a microsecond) to 2^30 ms (12 days). */
enum { HISTOGRAM_LEAST_POWER = -10, HISTOGRAM_POWERS = 40, HISTOGRAM_DIVISIONS = 1024 };

/* All zeros is an empty histogram. */
struct latency_histogram {
    uint64_t count;
    uint64_t endless;      /* infinite latencies, which are in no other member */
    double sum_ms, max_ms; /* exact */
    uint64_t buckets[HISTOGRAM_POWERS * HISTOGRAM_DIVISIONS];
};

/* Counts a latency in its bucket, and in the histogram's count, sum and maximum. Infinity,
 * for what will never be answered, counts only as endless. */
void histogram_add(struct latency_histogram *histogram, double ms);

/* The latency that so many percent of all met, rounded up to the end of its bucket but never past
 * the maximum. It is infinite if it falls among the endless, and NaN if the histogram is empty. */
double histogram_percentile(const struct latency_histogram *histogram, unsigned percent);

/* The mean of the finite latencies; NaN if there are none. */
double histogram_mean(const struct latency_histogram *histogram);
