#include "load/histogram.h"

#include <math.h>

#include "base/compiler.h"

/* The index of a latency's bucket. A latency outside the range goes to the first or last bucket. */
static size_t bucket_of(double ms)
{
    double least = ldexp(1, HISTOGRAM_LEAST_POWER);
    int power;

    /* The fraction is at least 0.5 and below 1. */
    double fraction = frexp(fmax(ms, least) / least, &power);
    size_t bucket = (size_t)(power - 1) * HISTOGRAM_DIVISIONS +
                    (size_t)((2 * fraction - 1) * HISTOGRAM_DIVISIONS);
    return min_size(bucket, HISTOGRAM_POWERS * HISTOGRAM_DIVISIONS - 1);
}

/* A bucket's upper bound, in milliseconds. */
static double end_of(size_t bucket)
{
    int power = HISTOGRAM_LEAST_POWER + (int)(bucket / HISTOGRAM_DIVISIONS);
    return ldexp(1 + (double)(bucket % HISTOGRAM_DIVISIONS + 1) / HISTOGRAM_DIVISIONS, power);
}

void histogram_add(struct latency_histogram *histogram, double ms)
{
    if (isinf(ms)) {
        histogram->endless++;
        return;
    }
    histogram->buckets[bucket_of(ms)]++;
    histogram->count++;
    histogram->sum_ms += ms;
    histogram->max_ms = fmax(histogram->max_ms, ms);
}

double histogram_percentile(const struct latency_histogram *histogram, unsigned percent)
{
    uint64_t rank = divide_up((histogram->count + histogram->endless) * percent, 100);

    if (rank == 0)
        return NAN;
    if (rank > histogram->count)
        return INFINITY;

    size_t bucket = 0;
    for (; rank > histogram->buckets[bucket]; bucket++)
        rank -= histogram->buckets[bucket];
    return fmin(end_of(bucket), histogram->max_ms);
}

double histogram_mean(const struct latency_histogram *histogram)
{
    return histogram->count ? histogram->sum_ms / (double)histogram->count : NAN;
}
