#include "bench/load/zipf.h"

#include <math.h>
#include <stdlib.h>

#include "router/router.h"

/* The chance that a token picks each expert. They add up to top_k. */
static void find_chances(double skew, unsigned experts, unsigned top_k, double *chances)
{
    double tail[MAX_EXPERTS + 1], left = top_k;

    tail[experts] = 0;
    for (unsigned e = experts; e-- > 0;) {
        chances[e] = pow(e + 1, -skew);
        tail[e] = tail[e + 1] + chances[e];
    }
    for (unsigned e = 0; e < experts; e++) {
        chances[e] = fmin(1, left * chances[e] / tail[e]);
        left -= chances[e];
    }
}

void zipf_set(struct zipf *zipf, double skew)
{
    find_chances(skew, zipf->experts, zipf->top_k, zipf->bounds);
    for (unsigned e = 1; e < zipf->experts; e++)
        zipf->bounds[e] += zipf->bounds[e - 1];
}

/* Drawing one expert after another without replacement would flatten the law. Instead, with the
 * chances laid end to end, points one apart hit each expert with exactly its chance, and at most
 * once. The search's limits keep that so under rounding. */
void zipf_pick(const struct zipf *zipf, double uniform, int32_t *experts)
{
    unsigned low = 0;

    for (unsigned k = 0; k < zipf->top_k; k++) {
        unsigned high = zipf->experts - zipf->top_k + k;
        while (low < high) {
            unsigned middle = (low + high) / 2;
            if (zipf->bounds[middle] > uniform + k)
                high = middle;
            else
                low = middle + 1;
        }
        experts[k] = (int32_t)low++;
    }
}

static int larger_first(const void *a, const void *b)
{
    double x = *(const double *)a, y = *(const double *)b;
    return (x < y) - (x > y);
}

static double mean_log_rank(const double *load, unsigned experts)
{
    double sum = 0, total = 0;

    for (unsigned e = 0; e < experts; e++) {
        sum += load[e] * log(e + 1);
        total += load[e];
    }
    return sum / total;
}

/* The likeliest power law is the one with the same mean logarithm of rank, which falls as the skew
 * rises. */
double zipf_fit(const uint64_t *expert_tokens, unsigned experts, unsigned top_k)
{
    double load[MAX_EXPERTS], low = 0, high = MAX_SKEW;

    for (unsigned e = 0; e < experts; e++)
        load[e] = (double)expert_tokens[e];
    qsort(load, experts, sizeof *load, larger_first);
    double measured = mean_log_rank(load, experts);

    while (high - low > 1e-4) {
        double middle = (low + high) / 2;
        find_chances(middle, experts, top_k, load);
        if (mean_log_rank(load, experts) > measured + 1e-12)
            low = middle;
        else
            high = middle;
    }
    return low;
}
