/* ?logits and exclude, against the real daemon. The demo has 8 experts, takes the 2 with the
 * largest logits, and weighs them by a softmax over those 2. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "tests/support/bodies.h"
#include "tests/support/test.h"

#define FORWARD "/v1/layers/0/forward"
#define ROUTE   "/v1/layers/0/route"
#define TOKEN   "\"tokens\": [1, 2, 3, 4, 5, 6, 7, 8]"

enum { TOKENS = 50, WIDTH = 8, EXPERTS = 8, TOP_K = 2 };

static struct daemon *moed;
static float *x;

/* Batches of 16 tokens make a request run in slices. */
static int start(UNUSED void **state)
{
    moed = daemon_start(LIST("--max-batch-tokens", "16"));
    x = random_floats(1, (size_t)TOKENS * WIDTH);
    return 0;
}

static int stop(UNUSED void **state)
{
    daemon_stop(moed);
    free(x);
    return 0;
}

static struct answer post_tokens(const char *path)
{
    return post_body(moed, path, tokens_as_safetensors(x, TOKENS, WIDTH), NULL);
}

static void assert_same_piece(const struct answer *a, const struct answer *b, const char *name)
{
    struct piece ours = answer_piece(a, name), theirs = answer_piece(b, name);

    assert_string_equal(ours.shape, theirs.shape);
    assert_memory_equal(ours.data, theirs.data, ours.size);
}

/* Checks a reply's experts and weights against its logits. excluded has a bit for each expert. */
static void assert_follows_logits(const struct answer *answer, unsigned excluded)
{
    float logits[TOKENS][EXPERTS], weights[TOKENS][TOP_K];
    int32_t experts[TOKENS][TOP_K];

    assert_string_equal(answer_piece(answer, "logits").shape, "[50,8]");
    memcpy(logits, answer_piece(answer, "logits").data, sizeof logits);
    memcpy(experts, answer_piece(answer, "experts").data, sizeof experts);
    memcpy(weights, answer_piece(answer, "weights").data, sizeof weights);
    for (size_t t = 0; t < TOKENS; t++) {
        const float first = logits[t][experts[t][0]], second = logits[t][experts[t][1]];
        unsigned chosen = 1U << experts[t][0] | 1U << experts[t][1];

        assert_int_equal(chosen & excluded, 0);
        for (unsigned e = 0; e < EXPERTS; e++)
            assert_true((chosen | excluded) >> e & 1 || logits[t][e] < second);
        assert_float_equal(weights[t][0], 1 / (1 + exp((double)second - first)), 1e-6);
    }
}

static void logits_explain_the_routing_and_change_nothing(UNUSED void **state)
{
    struct answer plain = post_tokens(FORWARD), forward = post_tokens(FORWARD "?logits=true");
    struct answer route = post_tokens(ROUTE "?logits=1");

    assert_follows_logits(&forward, 0);
    assert_same_piece(&forward, &route, "logits");
    assert_same_piece(&forward, &plain, "outputs");
    assert_same_piece(&forward, &plain, "weights");
    assert_same(post_tokens(FORWARD "?logits=false&exclude="), plain);
    assert_answer(post_body(moed, FORWARD "?logits=1", tokens_as_npy(x, 1, WIDTH), NULL), 200,
                  "\"logits\":[[");
    assert_answer(daemon_post(moed, ROUTE "?logits=1", "{\"tokens\": []}"), 200, "\"logits\":[]");
    answer_free(plain);
    answer_free(forward);
    answer_free(route);
}

static void excluded_experts_give_way_to_the_next_best(UNUSED void **state)
{
    struct answer all = post_tokens(ROUTE "?logits=true");
    struct answer fewer = post_tokens(FORWARD "?logits=true&exclude=7,0,3,3");
    const struct piece listed[] = {
        {"tokens", "F32", "[50,8]", x, sizeof *x * TOKENS * WIDTH},
        {"exclude", "I32", "[3]", (int32_t[]){0, 3, 7}, 3 * sizeof(int32_t)},
    };
    const struct piece routed[] = {listed[0], answer_piece(&fewer, "experts"),
                                   answer_piece(&fewer, "weights")};

    assert_follows_logits(&fewer, 1 << 0 | 1 << 3 | 1 << 7);
    assert_same_piece(&fewer, &all, "logits");
    assert_same(post_body(moed, FORWARD "?logits=true", safetensors_body(listed, 2), NULL), fewer);

    struct answer replayed = post_body(moed, FORWARD, safetensors_body(routed, 3), NULL);
    assert_same_piece(&fewer, &replayed, "outputs");
    assert_answer(
        daemon_post(moed, ROUTE, "{" TOKEN ", \"top_k\": 1, \"exclude\": [0,1,2,3,4,6,7]}"), 200,
        "\"experts\":[5]");
    answer_free(all);
    answer_free(fewer);
    answer_free(replayed);
}

static void bad_options_are_refused_by_name(UNUSED void **state)
{
    static const char *const cases[][3] = {
        {ROUTE "?logits=maybe", "{" TOKEN "}", "?logits takes true or false"},
        {ROUTE "?exclude=1,,2", "{" TOKEN "}", "?exclude takes a list"},
        {ROUTE "?exclude=1,", "{" TOKEN "}", "?exclude takes a list"},
        {ROUTE "?exclude=-1", "{" TOKEN "}", "?exclude takes a list"},
        {ROUTE "?exclude=8", "{" TOKEN "}", "exclude holds 8; layer 0 has experts 0 to 7"},
        {ROUTE "?exclude=1", "{" TOKEN ", \"exclude\": [2]}", "exclude is given twice"},
        {ROUTE, "{" TOKEN ", \"exclude\": [0.5]}", "exclude holds 0.5"},
        {ROUTE, "{" TOKEN ", \"exclude\": [[1]]}", "one list for all the tokens"},
        {ROUTE "?exclude=0,1,2,3,4,5,6", "{" TOKEN "}",
         "top_k is 2, but exclude leaves a token as few as 1"},
        {FORWARD "?exclude=1", "{" TOKEN ", \"experts\": [0], \"weights\": [1]}", "exclude cannot"},
        {FORWARD "?logits=1", "{" TOKEN ", \"experts\": [0], \"weights\": [1]}", "?logits cannot"},
        {"/v1/layers/0/experts", "{" TOKEN ", \"experts\": [0], \"exclude\": [1]}", "no router"},
    };

    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_error(daemon_post(moed, cases[i][0], cases[i][1]), 400, cases[i][2]);
}

/* A request that can never fit must get 413, and not a 503 that its client would retry. */
static void logits_count_against_the_buffers(UNUSED void **state)
{
    struct daemon *small = daemon_start(LIST("--max-buffer-mb", "4"));
    json_t *model = answer_json(daemon_get(small, "/v1/model"));
    size_t most = (size_t)json_integer_value(json_object_get(model, "max_request_tokens"));
    float *many = random_floats(2, most * WIDTH);

    assert_answer(post_body(small, ROUTE, tokens_as_npy(many, most, WIDTH), NULL), 200, "weights");
    assert_error(post_body(small, ROUTE "?logits=1", tokens_as_npy(many, most, WIDTH), NULL), 413,
                 "split it");
    free(many);
    json_decref(model);
    daemon_stop(small);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(logits_explain_the_routing_and_change_nothing),
        cmocka_unit_test(excluded_experts_give_way_to_the_next_best),
        cmocka_unit_test(bad_options_are_refused_by_name),
        cmocka_unit_test(logits_count_against_the_buffers),
    };

    return cmocka_run_group_tests(tests, start, stop);
}
