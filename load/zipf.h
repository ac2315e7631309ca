/* zipf.h - routing in which expert e's load is proportional to 1 / (e + 1)^skew.
 *
 * A token picks an expert at most once, so an expert's share is capped at all the tokens. The
 * experts below the cap divide the rest of the load among them by the same law.
 */
#pragma once

#include "base/random.h"

enum { MAX_SKEW = 16 };

struct zipf {
    unsigned experts, top_k;
    double *chances; /* [experts] */
};

/* Fills zipf->chances with the chance that a token picks each expert. They add up to top_k. */
void zipf_set(struct zipf *zipf, double skew);

/* Picks one token's top_k different experts at random, each with its chance in zipf->chances. */
void zipf_pick(const struct zipf *zipf, struct random *random, int32_t *experts);

/* Returns the skew that best fits these counts of tokens, once they are sorted from the hottest
 * expert down. */
double zipf_fit(const uint64_t *expert_tokens, unsigned experts, unsigned top_k);
