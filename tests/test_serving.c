/* What comes back over HTTP is right, and the same to the bit whatever else the daemon does. */
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "tests/support/test.h"
#include "tests/support/wire.h"

#define FORWARD "/v1/layers/0/forward"
#define MODEL   "tests/models/heavy.json", "--random-weights", "--layers", "0-1"

enum { WIDTH = 64, BATCH = 512, ROW_BYTES = WIDTH * sizeof(float) };

static float float_at(struct piece piece, size_t i)
{
    float value;

    memcpy(&value, (const char *)piece.data + i * sizeof value, sizeof value);
    return value;
}

/* A bit for each expert that a token went to. */
static uint64_t expert_set(struct piece experts, size_t token, size_t top_k)
{
    uint64_t set = 0;

    for (size_t i = token * top_k; i < (token + 1) * top_k; i++)
        set |= UINT64_C(1) << ((const uint8_t *)experts.data)[i * sizeof(int32_t)];
    return set;
}

static void check_layer(struct daemon *moed, const json_t *layer, const char *file, size_t size)
{
    int index = (int)json_integer_value(json_object_get(layer, "index"));
    size_t top_k = (size_t)json_integer_value(json_object_get(layer, "top_k"));
    struct piece tokens = piece_of(file, size, "tokens");
    double difference = 0, norm = 0;
    char path[64], name[32];

    snprintf(path, sizeof path, "/v1/layers/%d/forward", index);
    struct answer answer = post_body(moed, path, safetensors_body(&tokens, 1), NULL);

    snprintf(name, sizeof name, "%d.outputs", index);
    struct piece expected = piece_of(file, size, name), got = answer_piece(&answer, "outputs");
    assert_string_equal(got.shape, expected.shape);
    for (size_t i = 0; i < expected.size / sizeof(float); i++) {
        difference += pow(float_at(got, i) - float_at(expected, i), 2);
        norm += pow(float_at(expected, i), 2);
    }
    assert_true(sqrt(difference / norm) <= 1e-5);

    snprintf(name, sizeof name, "%d.experts", index);
    expected = piece_of(file, size, name);
    got = answer_piece(&answer, "experts");
    assert_string_equal(got.shape, expected.shape);
    for (size_t token = 0; token < got.size / sizeof(int32_t) / top_k; token++)
        assert_int_equal(expert_set(got, token, top_k), expert_set(expected, token, top_k));
    answer_free(answer);
}

static void checkpoints_match_transformers(void **state)
{
    static const char *const names[] = {"mixtral-f32", "mixtral-sharded", "granitemoe",
                                        "deepseek_v3", "gpt_oss"};

    (void)state;
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        char folder[64], path[128], *file = NULL;
        struct error err;
        size_t size = 0, n;
        json_t *layer;

        snprintf(folder, sizeof folder, "tests/fixtures/%s", names[i]);
        snprintf(path, sizeof path, "%s/expected.safetensors", folder);
        assert_ok(file_read(path, 1 << 20, &file, &size, &err));
        struct daemon *moed = daemon_start(LIST(folder, "--weights", "f32"));
        json_t *model = answer_json(daemon_get(moed, "/v1/model"));
        json_array_foreach (json_object_get(model, "layers"), n, layer)
            check_layer(moed, layer, file, size);
        assert_true(n > 0);
        json_decref(model);
        daemon_stop(moed);
        free(file);
    }
}

static void a_shard_names_the_layers_that_it_lacks(void **state)
{
    struct daemon *moed = daemon_start(LIST("tests/fixtures/mixtral-f32", "--layers", "1"));

    (void)state;
    assert_answer(daemon_get(moed, "/v1/model"), 200, "\"servable_layers\":[0,1]");
    assert_error(daemon_post(moed, FORWARD, "{}"), 404, "no layer 0 here; the layers loaded are 1");
    daemon_stop(moed);
}

static void assert_rows(struct answer answer, const struct answer *whole, size_t first,
                        size_t count)
{
    const char *rows = answer_piece(whole, "outputs").data;

    assert_int_equal(answer_piece(&answer, "outputs").size, count * ROW_BYTES);
    assert_memory_equal(answer_piece(&answer, "outputs").data, rows + first * ROW_BYTES,
                        count * ROW_BYTES);
    answer_free(answer);
}

static int post_rows(struct daemon *moed, const char *path, const float *x, size_t count)
{
    struct body body = tokens_as_safetensors(x, count, WIDTH);
    int fd = wire_post(moed, path, body);

    free(body.bytes);
    return fd;
}

/* Clients send pieces of x all at once, among requests for another layer, for other numbers of
 * experts, for routing alone, and with a token that overflows. */
static void check_among_others(struct daemon *moed, const float *x, const struct answer *whole)
{
    static const char *const others[] = {"/v1/layers/1/forward", FORWARD "?top_k=4",
                                         "/v1/layers/0/route", FORWARD};
    static const float overflowing[2 * WIDTH] = {[WIDTH] = 1e30F};
    enum { CLIENTS = 31 }; /* of 1, 2, 3... tokens */
    int fds[CLIENTS], other_fds[CLIENTS];

    for (size_t i = 0, first = 0; i < CLIENTS; first += ++i) {
        fds[i] = post_rows(moed, FORWARD, x + first * WIDTH, i + 1);
        other_fds[i] = post_rows(moed, others[i % 4], i % 4 == 3 ? overflowing : x, 2);
    }
    for (size_t i = 0, first = 0; i < CLIENTS; first += ++i) {
        assert_rows(wire_finish(fds[i]), whole, first, i + 1);
        assert_answer(wire_finish(other_fds[i]), i % 4 == 3 ? 422 : 200, "");
    }
}

static void a_token_gives_the_same_bits_in_any_company(void **state)
{
    const char *weights = *state;
    float *x = random_floats(7, (size_t)BATCH * WIDTH);
    struct daemon *one = daemon_start(LIST(MODEL, "--weights", weights, "--threads", "1"));
    struct daemon *two = daemon_start(
        LIST(MODEL, "--weights", weights, "--threads", "2", "--max-batch-tokens", "37"));
    struct answer whole = post_body(one, FORWARD, tokens_as_safetensors(x, BATCH, WIDTH), NULL);

    assert_int_equal(daemon_figure(one, "batch_tokens", "count"), 1);
    assert_same(post_body(two, FORWARD, tokens_as_safetensors(x, BATCH, WIDTH), NULL), whole);
    for (size_t token = 0; token < BATCH; token += 73) {
        assert_rows(wire_finish(post_rows(one, FORWARD, x + token * WIDTH, 1)), &whole, token, 1);
        assert_rows(wire_finish(post_rows(two, FORWARD, x + token * WIDTH, 1)), &whole, token, 1);
    }
    check_among_others(one, x, &whole);
    check_among_others(two, x, &whole);

    answer_free(whole);
    daemon_stop(one);
    daemon_stop(two);
    free(x);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(checkpoints_match_transformers),
        cmocka_unit_test(a_shard_names_the_layers_that_it_lacks),
        cmocka_unit_test_prestate(a_token_gives_the_same_bits_in_any_company, "stored"),
        cmocka_unit_test_prestate(a_token_gives_the_same_bits_in_any_company, "q8"),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
