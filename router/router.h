/* router.h - from a token's logits to its experts and their weights. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { MAX_EXPERTS = 4096 };

enum score {
    SCORE_SOFTMAX, /* over all experts; with normalize, that equals a softmax over the chosen */
    SCORE_SIGMOID,
    SCORE_SPARSEMIXER,   /* each pick gets a softmax over the remaining logits that are near it */
    SCORE_SQRT_SOFTPLUS, /* the square root of ln(1 + e^logit) */
};

struct routing_rule {
    enum score score;
    unsigned experts; /* 1 to MAX_EXPERTS */
    unsigned top_k;   /* the default; 1 to routing_most_experts() */
    bool normalize;   /* divide the chosen scores by their sum */
    float epsilon;    /* added to that sum; 0 for most families */
    float scale;      /* multiplies the weights, last of all */
    float jitter;     /* sparsemixer: a logit is near if its relative gap is at most twice this */

    bool biases_logits; /* the selection bias is added to the logits, and not to the scores */

    /* With groups > 1, the experts form that many equal runs, each ranked by the sum of its
     * group_best (1 or 2) best scores, and only the top_groups best runs are eligible. */
    unsigned groups, top_groups, group_best;
};

/* The largest top_k that the rule can fill. */
unsigned routing_most_experts(const struct routing_rule *rule);

/* The largest top_k that the rule can fill for any token without the experts that are set in
 * excluded, [rule->experts]. */
unsigned routing_most_without(const struct routing_rule *rule, const bool *excluded);

/* Sets the logits of the excluded experts to minus infinity. route_token then never chooses them,
 * for a top_k up to routing_most_without(), and gives them a score of 0. */
void routing_exclude(const struct routing_rule *rule, const bool *excluded, float *logits);

/* Chooses a token's top_k experts by the rule, and writes them and their weights, normalized and
 * scaled as the rule says, heaviest first. Ties go to the lower index.
 *
 * logits, [rule->experts], must be finite or excluded. selection_bias, of the same length or NULL,
 * is added to the scores (or the logits) for choosing, and never enters the weights. Sparsemixer
 * ignores it. */
void route_token(const struct routing_rule *rule, const float *selection_bias, const float *logits,
                 unsigned top_k, int32_t *experts, float *weights);

/* Weighs top_k experts that were chosen in another way, as route_token would have weighed them, and
 * sorts both arrays heaviest first. The rule's score is not sparsemixer. */
void route_weigh(const struct routing_rule *rule, const float *logits, unsigned top_k,
                 int32_t *experts, float *weights);

/* Multiplies each chosen expert's weight by that expert's factor, and sorts both arrays again. */
void route_rescale(const float *factors, unsigned top_k, int32_t *experts, float *weights);
