#include "router/router.h"

#include <math.h>
#include <string.h>

#include "base/exp.h"

/* The key of an expert that may not be chosen. Real keys are finite, since logits and biases
 * are. */
static const float EXCLUDED = -INFINITY;

unsigned routing_most_experts(const struct routing_rule *rule)
{
    return rule->groups > 1 ? rule->experts / rule->groups * rule->top_groups : rule->experts;
}

unsigned routing_most_without(const struct routing_rule *rule, const bool *excluded)
{
    const bool grouped = rule->groups > 1;
    const unsigned size = grouped ? rule->experts / rule->groups : rule->experts;
    unsigned groups_with[MAX_EXPERTS + 1]; /* by the number of experts that a group has left */
    unsigned most = 0;

    memset(groups_with, 0, (size + 1) * sizeof *groups_with);
    for (unsigned first = 0; first < rule->experts; first += size) {
        unsigned left = 0;
        for (unsigned e = first; e < first + size; e++)
            left += !excluded[e];
        groups_with[left]++;
    }

    /* At worst a token's best groups are the smallest. An empty group always ranks last. */
    unsigned wanted = grouped ? rule->top_groups : 1;
    for (unsigned left = 1; left <= size; left++) {
        unsigned taken = groups_with[left] < wanted ? groups_with[left] : wanted;
        most += taken * left;
        wanted -= taken;
    }
    return most;
}

void routing_exclude(const struct routing_rule *rule, const bool *excluded, float *logits)
{
    for (unsigned e = 0; e < rule->experts; e++)
        logits[e] = excluded[e] ? EXCLUDED : logits[e];
}

/* The largest of the values, or EXCLUDED if count is 0. */
static float largest(const float *values, unsigned count)
{
    float best = EXCLUDED;

    for (unsigned i = 0; i < count; i++)
        best = values[i] > best ? values[i] : best;
    return best;
}

/* Writes the indexes of the count largest keys into best, largest first. Ties go to the lower
 * index. */
static void find_best(const float *keys, unsigned key_count, unsigned count, int32_t *best)
{
    /* Cut the keys into count runs, and set the bar at the smallest of the runs' maxima. At least
     * count keys reach the bar, so those below it can be ignored, and few others remain to be
     * sorted. */
    float bar = INFINITY;
    for (size_t run = 0, size = key_count / count; run < count; run++)
        bar = at_most(bar, largest(keys + run * size, (unsigned)size));

    int32_t contenders[MAX_EXPERTS];
    unsigned found = 0;
    for (unsigned i = 0; i < key_count; i++) {
        contenders[found] = (int32_t)i;
        if (keys[i] >= bar) /* the store is outside the test, so this compiles without a branch */
            found++;
    }

    unsigned kept = 0;
    for (unsigned c = 0; c < found; c++) {
        // NOLINTNEXTLINE(*.ArraySubscript): found only counts entries that were written
        float key = keys[contenders[c]];
        if (kept == count && key <= keys[best[count - 1]])
            continue;
        unsigned k = kept < count ? kept++ : count - 1;
        for (; k > 0 && keys[best[k - 1]] < key; k--)
            best[k] = best[k - 1];
        best[k] = contenders[c];
    }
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

/* Turns every expert's logit into its score, by any function but sparsemixer. */
static void score_experts(const struct routing_rule *rule, const float *logits, float *scores)
{
    if (rule->score == SCORE_SOFTMAX) {
        softmax(logits, rule->experts, scores);
    } else if (rule->score == SCORE_SQRT_SOFTPLUS) {
        for (unsigned e = 0; e < rule->experts; e++)
            scores[e] = sqrtf(at_least(logits[e], 0) + log1pf(exp_f32(-fabsf(logits[e]))));
    } else {
#pragma omp simd
        for (unsigned e = 0; e < rule->experts; e++)
            scores[e] = sigmoid_f32(logits[e]);
    }
}

/* A group's score: its largest key, plus its second largest if group_best is 2 and it has one. */
static float rank_group(const float *keys, unsigned size, unsigned group_best)
{
    float first = EXCLUDED, second = EXCLUDED;

    for (unsigned i = 0; i < size; i++) {
        second = at_least(second, at_most(keys[i], first));
        first = at_least(first, keys[i]);
    }
    return group_best < 2 || second == EXCLUDED ? first : first + second;
}

/* Sets the keys of all the experts outside the top_groups best groups to EXCLUDED. */
static void exclude_weak_groups(const struct routing_rule *rule, float *keys)
{
    size_t size = rule->experts / rule->groups;
    float ranks[MAX_EXPERTS];
    int32_t order[MAX_EXPERTS];

    for (size_t g = 0; g < rule->groups; g++)
        ranks[g] = rank_group(keys + g * size, (unsigned)size, rule->group_best);
    find_best(ranks, rule->groups, rule->groups, order);
    for (size_t weak = rule->top_groups; weak < rule->groups; weak++)
        for (size_t i = 0; i < size; i++)
            keys[(size_t)order[weak] * size + i] = EXCLUDED;
}

/* Picks the top_k experts by their score, plus the bias if any, among the eligible groups. With
 * rule->biases_logits, it picks by logit plus bias. Each weight is the expert's score without the
 * bias, not yet normalized. */
static void choose_by_score(const struct routing_rule *rule, const float *bias, const float *logits,
                            unsigned top_k, int32_t *experts, float *weights)
{
    float scores[MAX_EXPERTS], keys[MAX_EXPERTS];

    score_experts(rule, logits, scores);

    /* Scores saturate and then tie, so rank by logit wherever that gives the same order. */
    bool by_logit = !bias && (rule->groups <= 1 || rule->group_best < 2);
    if (by_logit || rule->biases_logits) {
        memcpy(keys, logits, rule->experts * sizeof *keys);
    } else {
#pragma omp simd
        for (unsigned e = 0; e < rule->experts; e++)
            keys[e] = logits[e] == EXCLUDED ? EXCLUDED : scores[e];
    }
    if (bias) {
#pragma omp simd
        for (unsigned e = 0; e < rule->experts; e++)
            keys[e] += bias[e];
    }
    if (rule->groups > 1)
        exclude_weak_groups(rule, keys);

    find_best(keys, rule->experts, top_k, experts);
    for (unsigned k = 0; k < top_k; k++)
        weights[k] = scores[experts[k]];
}

/* Phi-MoE's rule: picks the top_k logits. Each pick's weight is its softmax among the logits that
 * are near it and have not been picked before it. */
static void choose_by_sparsemixer(const struct routing_rule *rule, const float *logits,
                                  unsigned top_k, int32_t *experts, float *weights)
{
    float keys[MAX_EXPERTS];

    memcpy(keys, logits, rule->experts * sizeof *keys);
    find_best(logits, rule->experts, top_k, experts);
    for (unsigned k = 0; k < top_k; k++) {
        float best = logits[experts[k]], sum = 1;

        keys[experts[k]] = EXCLUDED;
        for (unsigned e = 0; e < rule->experts; e++) {
            bool far = (best - keys[e]) / fmaxf(fabsf(keys[e]), best) > 2 * rule->jitter;
            if (keys[e] != EXCLUDED && !far)
                sum += exp_f32(keys[e] - best);
        }
        weights[k] = 1 / sum;
    }
}

/* Sorts by falling weight, and then by rising index. An insertion sort suits, because only a
 * selection bias or a tie leaves anything out of order. */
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

/* Turns the chosen experts' scores into their weights: divides them by their sum if the rule
 * normalizes, and multiplies them by its scale. Then sorts both arrays, heaviest first. */
static void finish_weights(const struct routing_rule *rule, unsigned top_k, int32_t *experts,
                           float *weights)
{
    float sum = 1e-20F + rule->epsilon; /* never 0, even if every score underflowed */

    for (unsigned k = 0; k < top_k; k++)
        sum += weights[k];
    for (unsigned k = 0; k < top_k; k++)
        weights[k] = (rule->normalize ? weights[k] / sum : weights[k]) * rule->scale;
    sort_heaviest_first(experts, weights, top_k);
}

void route_token(const struct routing_rule *rule, const float *selection_bias, const float *logits,
                 unsigned top_k, int32_t *experts, float *weights)
{
    if (rule->score == SCORE_SPARSEMIXER)
        choose_by_sparsemixer(rule, logits, top_k, experts, weights);
    else
        choose_by_score(rule, selection_bias, logits, top_k, experts, weights);
    finish_weights(rule, top_k, experts, weights);
}

void route_weigh(const struct routing_rule *rule, const float *logits, unsigned top_k,
                 int32_t *experts, float *weights)
{
    float scores[MAX_EXPERTS];

    score_experts(rule, logits, scores);
    for (unsigned k = 0; k < top_k; k++)
        weights[k] = scores[experts[k]];
    finish_weights(rule, top_k, experts, weights);
}

void route_rescale(const float *factors, unsigned top_k, int32_t *experts, float *weights)
{
    for (unsigned k = 0; k < top_k; k++)
        weights[k] *= factors[experts[k]];
    sort_heaviest_first(experts, weights, top_k);
}
