/* zipf.h - routing in which expert e's load is proportional to 1 / (e + 1)^skew.
 *
 * A token uses an expert at most once, so no expert can take more than all the tokens. Experts that
 * the law would put above that are held there, and the rest share what is left by the same law.
 */
#pragma once

#include "base/random.h"

enum { MAX_SKEW = 16 };

struct zipf {
    unsigned experts, top_k;
    double *chances; /* [experts] */
};

/* Sets the chance that a token picks each expert. They add up to top_k. */
void zipf_set(struct zipf *zipf, double skew);

/* Picks top_k different experts. */
void zipf_pick(const struct zipf *zipf, struct random *random, int32_t *experts);

/* The skew that best explains so many tokens for each expert, in whatever order they come. */
double zipf_fit(const uint64_t *expert_tokens, unsigned experts, unsigned top_k);
