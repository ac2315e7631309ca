/* Holds the router against a plain float64 one, on seeded random rules, and the plan likewise. */
#include <math.h>
#include <stdlib.h>

#include "router/plan.h"
#include "router/router.h"
#include "tests/support/synthetic.h"
#include "tests/support/test.h"

enum { EXPERTS = 512 };

/* How many of values come before values[i], in descending order. */
static unsigned rank_of(const double *values, unsigned count, unsigned i)
{
    unsigned rank = 0;

    for (unsigned j = 0; j < count; j++)
        rank += values[j] > values[i] || (values[j] == values[i] && j < i);
    return rank;
}

static void limit_groups(const struct routing_rule *rule, double *keys)
{
    unsigned size = rule->experts / rule->groups;
    double worth[EXPERTS] = {0};

    for (unsigned e = 0; e < rule->experts; e++)
        if (rank_of(keys + e - e % size, size, e % size) < (isinf(keys[e]) ? 1 : rule->group_best))
            worth[e / size] += keys[e];
    for (unsigned e = 0; e < rule->experts; e++)
        if (rank_of(worth, rule->groups, e / size) >= rule->top_groups)
            keys[e] = -INFINITY;
}

/* Every expert's weight, with 0 for those that are not chosen. */
static void reference(const struct routing_rule *rule, const float *bias, const float *logits,
                      double *weights)
{
    double keys[EXPERTS] = {0}, sum = 0, chosen = 0;

    for (unsigned e = 0; e < rule->experts; e++)
        sum += exp((double)logits[e]);
    for (unsigned e = 0; e < rule->experts; e++) {
        weights[e] = exp((double)logits[e]) /
                     (rule->score == SCORE_SOFTMAX ? sum : 1 + exp((double)logits[e]));
        keys[e] = isinf(logits[e]) ? -INFINITY : weights[e] + (bias ? bias[e] : 0);
    }
    if (rule->groups > 1)
        limit_groups(rule, keys);
    for (unsigned e = 0; e < rule->experts; e++) {
        weights[e] *= rank_of(keys, rule->experts, e) < rule->top_k;
        chosen += weights[e];
    }
    for (unsigned e = 0; e < rule->experts; e++)
        weights[e] *= rule->scale / (rule->normalize ? chosen + rule->epsilon : 1);
}

static struct routing_rule random_rule(void)
{
    struct routing_rule rule = {.scale = 0.5F + (float)random_below(4)};

    rule.score = random_below(2) ? SCORE_SOFTMAX : SCORE_SIGMOID;
    rule.normalize = random_below(2);
    rule.epsilon = random_below(2) ? 0 : 1e-3F;
    rule.groups = 1U << random_below(4);
    rule.top_groups = 1 + random_below(rule.groups);
    rule.group_best = 1 + random_below(2);
    rule.experts = rule.groups * (1 + random_below(EXPERTS / 8));
    rule.top_k = 1 + random_below((unsigned)min_size(routing_most_experts(&rule), 12));
    return rule;
}

static void random_rules_match_the_reference(UNUSED void **state)
{
    for (int round = 0; round < 500; round++) {
        struct routing_rule rule = random_rule();
        float logits[EXPERTS], bias[EXPERTS], weights[EXPERTS];
        int32_t experts[EXPERTS];
        double expected[EXPERTS];

        for (unsigned e = 0; e < rule.experts; e++) {
            logits[e] = 2 * random_bell();
            bias[e] = random_bell() / 4 - 1;
        }
        route_token(&rule, round % 2 ? bias : NULL, logits, rule.top_k, experts, weights);
        reference(&rule, round % 2 ? bias : NULL, logits, expected);
        for (unsigned k = 0; k < rule.top_k; k++) {
            assert_in_range(experts[k], 0, rule.experts - 1);
            assert_true(fabs(weights[k] - expected[experts[k]]) < 2e-6 * expected[experts[k]]);
            assert_true(k == 0 || weights[k] <= weights[k - 1]);
            expected[experts[k]] = 0; /* so that a repeat fails */
        }
    }
}

static void excluded_experts_are_as_if_absent(UNUSED void **state)
{
    for (int round = 0; round < 500; round++) {
        struct routing_rule rule = random_rule();
        float logits[EXPERTS], absent[EXPERTS], bias[EXPERTS], weights[EXPERTS];
        const unsigned tenths = random_below(10);
        bool excluded[EXPERTS];
        int32_t experts[EXPERTS];
        double expected[EXPERTS];

        for (unsigned e = 0; e < rule.experts; e++) {
            excluded[e] = e > 0 && random_below(10) < tenths;
            logits[e] = 2 * random_bell();
            absent[e] = excluded[e] ? -INFINITY : logits[e];
            bias[e] = random_bell() / 4 - 1;
        }
        rule.top_k = (unsigned)min_size(routing_most_without(&rule, excluded), 12);
        routing_exclude(&rule, excluded, logits);
        route_token(&rule, round % 2 ? bias : NULL, logits, rule.top_k, experts, weights);
        reference(&rule, round % 2 ? bias : NULL, absent, expected);
        for (unsigned k = 0; k < rule.top_k; k++) {
            assert_false(excluded[experts[k]]);
            assert_true(fabs(weights[k] - expected[experts[k]]) < 2e-6 * expected[experts[k]]);
            expected[experts[k]] = 0;
        }
    }
}

static void exclusions_count_against_the_smallest_groups(UNUSED void **state)
{
    struct routing_rule rule = {.experts = 12};
    const bool excluded[12] = {1, 1, 1, 0, 0, 0, 1, 0, 1, 0, 1, 0}; /* leaves 0, 3, 1 and 2 */

    assert_int_equal(routing_most_without(&rule, excluded), 6);
    rule.groups = 4;
    for (rule.top_groups = 1; rule.top_groups <= 4; rule.top_groups++)
        assert_int_equal(routing_most_without(&rule, excluded),
                         ((int[]){1, 3, 6, 6})[rule.top_groups - 1]);
}

static void ties_go_to_the_lower_index(UNUSED void **state)
{
    struct routing_rule rule = {
        .score = SCORE_SOFTMAX, .experts = 6, .normalize = true, .scale = 1};
    int32_t experts[3];
    float weights[3];

    route_token(&rule, NULL, (float[]){0, 2, 1, 2, 1, 1}, 3, experts, weights);
    assert_memory_equal(experts, ((int32_t[]){1, 3, 2}), sizeof experts);
}

static void extreme_logits_give_finite_weights(UNUSED void **state)
{
    struct routing_rule rule = {.experts = 4, .normalize = true, .scale = 1, .jitter = 0.01F};
    const float cases[][4] = {{-3e38F, 3e38F, 0, 1e30F}, {-500, -200, -400, -300}};
    int32_t experts[2];
    float weights[2];

    for (rule.score = SCORE_SOFTMAX; rule.score <= SCORE_SPARSEMIXER; rule.score++) {
        for (size_t i = 0; i < COUNT_OF(cases); i++) {
            route_token(&rule, NULL, cases[i], 2, experts, weights);
            assert_memory_equal(experts, ((int32_t[]){1, 3}), sizeof experts);
            assert_true(isfinite(weights[0]) && isfinite(weights[1]));
        }
    }
}

static void sparsemixer_shares_weight_only_with_near_logits(UNUSED void **state)
{
    struct routing_rule rule = {
        .score = SCORE_SPARSEMIXER, .experts = 4, .scale = 1, .jitter = 0.01F};
    int32_t experts[2];
    float weights[2];

    route_token(&rule, NULL, (float[]){1, 10, 9.875F, -3}, 2, experts, weights);
    assert_memory_equal(experts, ((int32_t[]){2, 1}), sizeof experts);
    assert_float_equal(weights[0], 1, 0);
    assert_float_equal(weights[1], 1 / (1 + exp(-0.125)), 1e-6);

    float logits[] = {1, 10, 9.875F, -3};
    routing_exclude(&rule, (bool[]){0, 0, 1, 0}, logits);
    route_token(&rule, NULL, logits, 2, experts, weights);
    assert_memory_equal(experts, ((int32_t[]){0, 1}), sizeof experts);
    assert_memory_equal(weights, ((float[]){1, 1}), sizeof weights);
}

static void check_plan(const struct pair *pairs, size_t count, unsigned experts)
{
    static struct pair sorted[3000];
    static struct bundle bundles[3000];
    static uint32_t places[MOST_STRETCHES * 300];
    struct plan plan = {pairs,   count, 1 + random_below(MOST_STRETCHES), experts, places, sorted,
                        bundles, 0};
    size_t at = 0;

    const size_t wanted = random_below(2 * BUNDLE_TOKENS);
    for (size_t s = 0; s < plan.stretches; s++)
        plan_count(&plan, s);
    plan_cut(&plan, wanted);
    for (size_t s = plan.stretches; s-- > 0;)
        plan_place(&plan, s);
    assert_true(plan.bundle_count <= plan_most_bundles(count, experts));
    for (const struct bundle *b = bundles; b < bundles + plan.bundle_count; b++) {
        assert_int_equal(b->first, at);
        assert_in_range(b->count, 1, min_size(max_size(wanted, FINE_BUNDLE_TOKENS), BUNDLE_TOKENS));
        for (; at < b->first + b->count; at++) {
            assert_int_equal(sorted[at].expert, b->expert);
            assert_memory_equal(&sorted[at], &pairs[sorted[at].token], sizeof *pairs);
            assert_true(at == 0 || sorted[at - 1].expert * count + sorted[at - 1].token <
                                       sorted[at].expert * count + sorted[at].token);
        }
    }
    assert_int_equal(at, count);
}

static void a_plan_holds_each_pair_once_and_in_order(UNUSED void **state)
{
    static struct pair pairs[3000];

    for (int round = 0; round < 200; round++) {
        unsigned experts = 1 + random_below(round % 2 ? 4 : 300), count = random_below(3000);
        for (uint32_t i = 0; i < count; i++)
            pairs[i] = (struct pair){i, random_below(experts), random_bell(), i};
        check_plan(pairs, count, experts);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(random_rules_match_the_reference),
        cmocka_unit_test(excluded_experts_are_as_if_absent),
        cmocka_unit_test(exclusions_count_against_the_smallest_groups),
        cmocka_unit_test(ties_go_to_the_lower_index),
        cmocka_unit_test(extreme_logits_give_finite_weights),
        cmocka_unit_test(sparsemixer_shares_weight_only_with_near_logits),
        cmocka_unit_test(a_plan_holds_each_pair_once_and_in_order),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
