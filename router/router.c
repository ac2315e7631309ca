#include "router/router.h"

#include <math.h>
#include <string.h>

#include "base/exp.h"

/* No score is this low, since logits and biases are finite. */
static const float EXCLUDED = -INFINITY;

unsigned routing_most_experts(const struct routing_rule *rule)
{
    return rule->groups > 1 ? rule->experts / rule->groups * rule->top_groups : rule->experts;
}

static float largest(const float *values, unsigned count)
{
    float best = EXCLUDED;

#pragma omp simd reduction(max : best)
    for (unsigned i = 0; i < count; i++)
        best = values[i] > best ? values[i] : best;
    return best;
}

/* Excludes the first of the largest keys from later rounds, and returns its index. */
static unsigned take_best(float *keys, unsigned count)
{
    float best = largest(keys, count);
    unsigned first = count;

#pragma omp simd reduction(min : first)
    for (unsigned i = 0; i < count; i++) {
        unsigned candidate = keys[i] == best ? i : count;
        first = candidate < first ? candidate : first;
    }
    keys[first] = EXCLUDED;
    return first;
}

static void softmax(const float *logits, unsigned count, float *scores)
{
    float top = largest(logits, count), sum = 0;

#pragma omp simd reduction(+ : sum)
    for (unsigned e = 0; e < count; e++) {
        scores[e] = exp_f32(logits[e] - top);
        sum += scores[e];
    }
#pragma omp simd
    for (unsigned e = 0; e < count; e++)
        scores[e] /= sum;
}

static float rank_group(float *keys, unsigned size, unsigned group_best)
{
    float first = largest(keys, size);

    if (group_best < 2 || size < 2)
        return first;
    unsigned at = take_best(keys, size);
    float second = largest(keys, size);
    keys[at] = first;
    return first + second;
}

static void exclude_weak_groups(const struct routing_rule *rule, float *keys)
{
    unsigned size = rule->experts / rule->groups;
    float ranks[MAX_EXPERTS];

    for (size_t g = 0; g < rule->groups; g++)
        ranks[g] = rank_group(keys + g * size, size, rule->group_best);
    for (unsigned kept = 0; kept < rule->top_groups; kept++)
        take_best(ranks, rule->groups);
    for (unsigned e = 0; e < rule->experts; e += size)
        for (unsigned i = 0; ranks[e / size] != EXCLUDED && i < size; i++)
            keys[e + i] = EXCLUDED;
}

static void choose_by_score(const struct routing_rule *rule, const float *bias, const float *logits,
                            unsigned top_k, int32_t *experts, float *weights)
{
    float scores[MAX_EXPERTS], keys[MAX_EXPERTS];

    if (rule->score == SCORE_SOFTMAX) {
        softmax(logits, rule->experts, scores);
    } else {
#pragma omp simd
        for (unsigned e = 0; e < rule->experts; e++)
            scores[e] = sigmoid_f32(logits[e]);
    }

    /* Scores saturate and then tie, so logits are the better keys wherever they rank alike. */
    bool by_logit = !bias && (rule->groups <= 1 || rule->group_best < 2);
    memcpy(keys, by_logit ? logits : scores, rule->experts * sizeof *keys);
    if (bias) {
#pragma omp simd
        for (unsigned e = 0; e < rule->experts; e++)
            keys[e] += bias[e];
    }
    if (rule->groups > 1)
        exclude_weak_groups(rule, keys);

    for (unsigned k = 0; k < top_k; k++) {
        experts[k] = (int32_t)take_best(keys, rule->experts);
        weights[k] = scores[experts[k]];
    }
}

static void choose_by_sparsemixer(const struct routing_rule *rule, const float *logits,
                                  unsigned top_k, int32_t *experts, float *weights)
{
    float keys[MAX_EXPERTS];

    memcpy(keys, logits, rule->experts * sizeof *keys);
    for (unsigned k = 0; k < top_k; k++) {
        experts[k] = (int32_t)take_best(keys, rule->experts);
        float best = logits[experts[k]], sum = 1;
        for (unsigned e = 0; e < rule->experts; e++) {
            bool far = (best - keys[e]) / fmaxf(fabsf(keys[e]), best) > 2 * rule->jitter;
            if (keys[e] != EXCLUDED && !far)
                sum += exp_f32(keys[e] - best);
        }
        weights[k] = 1 / sum;
    }
}

/* An insertion sort: only a selection bias or a tie leaves anything to move. */
static void sort_heaviest_first(int32_t *experts, float *weights, unsigned count)
{
    for (unsigned next = 1; next < count; next++) {
        int32_t expert = experts[next];
        float weight = weights[next];
        unsigned k = next;

        for (; k > 0; k--) {
            if (weights[k - 1] > weight || (weights[k - 1] == weight && experts[k - 1] < expert))
                break;
            experts[k] = experts[k - 1];
            weights[k] = weights[k - 1];
        }
        experts[k] = expert;
        weights[k] = weight;
    }
}

void route_token(const struct routing_rule *rule, const float *selection_bias, const float *logits,
                 unsigned top_k, int32_t *experts, float *weights)
{
    if (rule->score == SCORE_SPARSEMIXER)
        choose_by_sparsemixer(rule, logits, top_k, experts, weights);
    else
        choose_by_score(rule, selection_bias, logits, top_k, experts, weights);

    float sum = 1e-20F + rule->epsilon; /* never 0, even if every score underflowed */
    for (unsigned k = 0; k < top_k; k++)
        sum += weights[k];
    for (unsigned k = 0; k < top_k; k++)
        weights[k] = (rule->normalize ? weights[k] / sum : weights[k]) * rule->scale;
    sort_heaviest_first(experts, weights, top_k);
}
