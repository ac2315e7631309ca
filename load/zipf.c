#include "load/zipf.h"

#include <math.h>
#include <stdlib.h>

#include "experts/moed.h"

void zipf_set(struct zipf *zipf, double skew)
{
    double *chances = zipf->chances, tail[MOED_MAX_EXPERTS + 1], left = zipf->top_k;

    tail[zipf->experts] = 0;
    for (unsigned e = zipf->experts; e-- > 0;) {
        chances[e] = pow(e + 1, -skew);
        tail[e] = tail[e + 1] + chances[e];
    }
    for (unsigned e = 0; e < zipf->experts; e++) {
        chances[e] = fmin(1, left * chances[e] / tail[e]);
        left -= chances[e];
    }
}

/* Systematic sampling. The chances are laid end to end in a random order, on a line of length
 * top_k. Points are marked on it 1 apart from a random start, and each point picks the expert that
 * it falls in. So every expert is picked with exactly its chance, and never twice. Drawing the
 * experts one after another without replacement would give the hot ones less than their share. */
void zipf_pick(const struct zipf *zipf, struct random *random, int32_t *experts)
{
    int32_t unlaid[MOED_MAX_EXPERTS];
    double to_point = random_uniform(random);

    for (unsigned e = 0; e < zipf->experts; e++)
        unlaid[e] = (int32_t)e;
    for (unsigned left = zipf->experts, wanted = zipf->top_k; left > 0 && wanted > 0; left--) {
        unsigned at = (unsigned)(random_uniform(random) * left);
        int32_t expert = unlaid[at];
        unlaid[at] = unlaid[left - 1];
        to_point -= zipf->chances[expert];
        if (to_point < 0 || left == wanted) { /* rounding must not leave a token short */
            experts[--wanted] = expert;
            to_point++;
        }
    }
}

/* Compares two doubles, so that qsort puts the larger first. */
static int larger_first(const void *a, const void *b)
{
    double x = *(const double *)a, y = *(const double *)b;
    return (x < y) - (x > y);
}

/* The mean of ln(e + 1) over the experts e, weighted by their load. */
static double mean_log_rank(const double *load, unsigned experts)
{
    double sum = 0, total = 0;

    for (unsigned e = 0; e < experts; e++) {
        sum += load[e] * log(e + 1);
        total += load[e];
    }
    return sum / total;
}

/* A maximum-likelihood fit: the best power law has the same mean logarithm of rank as the counts.
 * That mean falls as the skew rises, so bisection finds the skew. */
double zipf_fit(const uint64_t *expert_tokens, unsigned experts, unsigned top_k)
{
    double load[MOED_MAX_EXPERTS], low = 0, high = MAX_SKEW;

    for (unsigned e = 0; e < experts; e++)
        load[e] = (double)expert_tokens[e];
    qsort(load, experts, sizeof *load, larger_first);
    double measured = mean_log_rank(load, experts);

    while (high - low > 1e-4) {
        double middle = (low + high) / 2;
        zipf_set(&(struct zipf){experts, top_k, load}, middle);
        if (mean_log_rank(load, experts) > measured + 1e-12)
            low = middle;
        else
            high = middle;
    }
    return low;
}
