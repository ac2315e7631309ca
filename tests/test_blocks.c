/* Blocks that need more than tokens, or whose experts are latent, through the daemon. Its batches
 * hold 3 tokens, so that each request is run in slices. Expected results are the fixtures'. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "tests/support/bodies.h"
#include "tests/support/scratch.h"
#include "tests/support/test.h"

#define ONES_12 "[1,1,1,1,1,1,1,1,1,1,1,1]"
#define ONES_20 "[1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1]"
#define TOKEN   "\"tokens\": [" ONES_20 "]"
#define FORWARD "/v1/layers/0/forward"

struct served {
    struct daemon *moed;
    char *expected;
    size_t size;
};

static struct served serve(const char *fixture)
{
    struct served served;
    struct error err;
    char path[128];

    snprintf(path, sizeof path, "tests/fixtures/%s/expected.safetensors", fixture);
    assert_ok(file_read(path, 1 << 20, &served.expected, &served.size, &err));
    *strrchr(path, '/') = '\0';
    served.moed = daemon_start(LIST(path, "--weights", "f32", "--max-batch-tokens", "3"));
    return served;
}

static void stop(struct served served)
{
    daemon_stop(served.moed);
    free(served.expected);
}

/* The fixture's tensor LAYER.NAME, or its tokens, under the name that a request gives it. */
static struct piece expected(const struct served *served, unsigned layer, const char *name)
{
    char key[32];

    snprintf(key, sizeof key, "%u.%s", layer, name);
    struct piece piece =
        piece_of(served->expected, served->size, strcmp(name, "tokens") == 0 ? name : key);
    piece.name = name;
    return piece;
}

static void assert_close(struct piece found, struct piece wanted)
{
    assert_int_equal(found.size, wanted.size);
    for (size_t at = 0; at < found.size; at += sizeof(float)) {
        float a, b;
        memcpy(&a, (const char *)found.data + at, sizeof a);
        memcpy(&b, (const char *)wanted.data + at, sizeof b);
        assert_true(fabsf(a - b) <= 1e-4F * (1 + fabsf(b)));
    }
}

/* Checks forward and route against the fixture, and that forward gives the same outputs for the
 * routing that route returned. input is NULL, or what the router needs besides the tokens. */
static void check_layer(const struct served *served, unsigned layer, const char *input)
{
    struct piece sent[3] = {expected(served, layer, "tokens")};
    const size_t count = input ? 2 : 1;
    char forward[32], route[32];

    if (input)
        sent[1] = expected(served, layer, input);
    snprintf(forward, sizeof forward, "/v1/layers/%u/forward", layer);
    snprintf(route, sizeof route, "/v1/layers/%u/route", layer);
    struct answer whole = post_body(served->moed, forward, safetensors_body(sent, count), NULL);
    struct answer routing = post_body(served->moed, route, safetensors_body(sent, count), NULL);
    assert_close(answer_piece(&whole, "outputs"), expected(served, layer, "outputs"));
    assert_close(answer_piece(&routing, "weights"), expected(served, layer, "weights"));

    sent[1] = answer_piece(&routing, "experts");
    sent[2] = answer_piece(&routing, "weights");
    assert_memory_equal(sent[1].data, expected(served, layer, "experts").data, sent[1].size);
    assert_same(post_body(served->moed, forward, safetensors_body(sent, 3), NULL), whole);
    answer_free(routing);
    answer_free(whole);
}

static void the_first_layers_route_by_token_id(UNUSED void **state)
{
    struct served served = serve("deepseek_v4");
    struct daemon *moed = served.moed;

    check_layer(&served, 0, "token_ids");
    check_layer(&served, 1, NULL);
    assert_answer(daemon_get(moed, "/v1/layers/0"), 200, "\"token_ids\"");
    assert_answer(daemon_get(moed, "/v2/models/layer-0"), 200, "\"token_ids\"");
    assert_answer(daemon_post(moed, FORWARD, "{" TOKEN ", \"token_ids\": [39]}"), 200, "outputs");
    assert_answer(daemon_post(moed, FORWARD, "{\"tokens\": " ONES_20 ", \"token_ids\": 0}"), 200,
                  "outputs");
    assert_answer(daemon_post(moed, FORWARD, "{\"tokens\": [], \"token_ids\": []}"), 200,
                  "outputs");
    assert_answer(daemon_post(moed, "/v1/layers/1/route", "{" TOKEN ", \"token_ids\": [3]}"), 200,
                  "experts");
    assert_answer(
        daemon_post(
            moed, "/v2/models/layer-0/infer",
            "{\"inputs\": [{\"name\": \"tokens\", \"datatype\": \"FP32\", \"shape\": [1, 20], "
            "\"data\": " ONES_20 "}, {\"name\": \"token_ids\", \"datatype\": \"INT64\", "
            "\"shape\": [1, 1], \"data\": [7]}]}"),
        200, "outputs");

    static const char *const refused[][2] = {
        {"{" TOKEN "}", "token_ids is missing; layer 0"},
        {"{" TOKEN ", \"token_ids\": [40]}", "token_ids[0] is 40; layer 0 takes ids from 0 to 39"},
        {"{" TOKEN ", \"token_ids\": [-1]}", "token_ids[0] is -1"},
        {"{" TOKEN ", \"token_ids\": [0.5]}", "token_ids[0] is 0.5"},
        {"{" TOKEN ", \"token_ids\": [1, 2]}", "token_ids has shape [2]"},
        {"{" TOKEN ", \"token_ids\": [1], \"top_k\": 2}", "gives each token id 3 experts"},
        {"{" TOKEN ", \"token_ids\": [1], \"exclude\": [2]}", "takes no exclude"},
        {"{" TOKEN ", \"token_ids\": [1], \"router_tokens\": [" ONES_20 "]}",
         "takes no router_tokens"},
    };
    for (size_t i = 0; i < COUNT_OF(refused); i++)
        assert_error(daemon_post(moed, FORWARD, refused[i][0]), 400, refused[i][1]);
    stop(served);
}

static void a_table_that_names_no_expert_is_refused(UNUSED void **state)
{
    const int64_t past_the_last = 6;
    size_t size;

    scratch_copy_fixture("deepseek_v4");
    char *file = scratch_read("model.safetensors", &size);
    struct piece table = piece_of(file, size, "model.layers.0.ffn.gate.tid2eid");
    memcpy((char *)table.data + table.size - sizeof past_the_last, &past_the_last,
           sizeof past_the_last);
    scratch_write("model.safetensors", file, size);
    free(file);

    struct daemon *moed = daemon_spawn(LIST("serve", "--port", "0", scratch_path("")));
    assert_int_not_equal(daemon_wait(moed), 0);
    assert_holds(daemon_log(moed), "tid2eid holds 6, but the experts are numbered 0 to 5");
    daemon_stop(moed);
}

static void the_router_reads_tokens_of_its_own(UNUSED void **state)
{
    struct served served = serve("gemma4-moe");
    struct daemon *moed = served.moed;

    check_layer(&served, 1, "router_tokens");
    assert_answer(daemon_get(moed, "/v1/layers/0"), 200, "\"router_tokens\"");
    assert_answer(daemon_post(moed, FORWARD, "{" TOKEN ", \"router_tokens\": [" ONES_20 "]}"), 200,
                  "outputs");
    assert_error(daemon_post(moed, FORWARD, "{" TOKEN "}"), 400, "router_tokens is missing");
    assert_error(daemon_post(moed, FORWARD, "{" TOKEN ", \"router_tokens\": [" ONES_12 "]}"), 400,
                 "router_tokens has shape [1, 12], but needs 20 values for each token");
    stop(served);
}

static void latent_experts_have_a_width_of_their_own(UNUSED void **state)
{
    struct served served = serve("nemotron_h-latent");
    struct daemon *moed = served.moed;
    const char *call = "/v1/layers/1/experts";

    check_layer(&served, 1, NULL);
    json_t *reply =
        answer_json(daemon_post(moed, call, "{\"tokens\": " ONES_12 ", \"experts\": [2]}"));
    assert_int_equal(json_array_size(json_array_get(json_object_get(reply, "outputs"), 0)), 12);
    json_decref(reply);
    assert_error(daemon_post(moed, call, "{" TOKEN ", \"experts\": [[2]]}"), 400, "takes 12");
    assert_error(daemon_post(moed, "/v1/layers/1/forward",
                             "{\"tokens\": [" ONES_20
                             ", [3e38,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1]]}"),
                 422, "tokens[1]");
    stop(served);
}

static void random_weights_serve_every_kind_of_block(UNUSED void **state)
{
    static const char *const cases[][3] = {
        {"tests/fixtures/deepseek_v4", FORWARD, "{" TOKEN ", \"token_ids\": [39]}"},
        {"tests/fixtures/gemma4-moe", FORWARD, "{" TOKEN ", \"router_tokens\": [" ONES_20 "]}"},
        {"tests/fixtures/nemotron_h-latent", "/v1/layers/1/forward", "{" TOKEN "}"},
    };

    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct daemon *moed = daemon_start(LIST(cases[i][0], "--random-weights"));
        assert_answer(daemon_post(moed, cases[i][1], cases[i][2]), 200, "outputs");
        daemon_stop(moed);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_first_layers_route_by_token_id),
        cmocka_unit_test_setup_teardown(a_table_that_names_no_expert_is_refused, scratch_create,
                                        scratch_remove),
        cmocka_unit_test(the_router_reads_tokens_of_its_own),
        cmocka_unit_test(latent_experts_have_a_width_of_their_own),
        cmocka_unit_test(random_weights_serve_every_kind_of_block),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
