/* Bodies so long that the workers decode and encode them in pieces, which begin in mid-token. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/half.h"
#include "tests/support/demo.h"

enum { OUTER = 3, INNER = 17001, COUNT = OUTER * INNER, NUMBERS = COUNT * WIDTH };

static float *many;
static struct answer expected; /* the reply to them, as safetensors of [OUTER][INNER][WIDTH] */

static struct answer post_tokens(const char *path, const char *dtype, const void *data, size_t size)
{
    struct piece tokens = {"tokens", "", "[3,17001,8]", data, size};

    snprintf(tokens.dtype, sizeof tokens.dtype, "%s", dtype);
    return post_pieces(path, &tokens, 1);
}

static int start(void **state)
{
    (void)state;
    moed = daemon_start(LIST("--max-queue-tokens", "100000"));
    many = random_floats(2, NUMBERS);
    for (size_t i = 0; i < NUMBERS; i++)
        many[i] = bf16_to_f32(f32_to_bf16(many[i]));
    expected = post_tokens(FORWARD, "F32", many, NUMBERS * sizeof *many);
    return 0;
}

static int stop(void **state)
{
    (void)state;
    answer_free(expected);
    free(many);
    daemon_stop(moed);
    return 0;
}

static struct body nested_json(void)
{
    struct body body = {.content_type = "Content-Type: application/json"};
    FILE *out = open_memstream(&body.bytes, &body.size);

    fputs("{\"tokens\": [[[", out);
    for (size_t i = 1; i <= NUMBERS; i++) {
        const char *between = i % ((size_t)INNER * WIDTH) ? "], [" : "]\n] ,\n[ [";
        fprintf(out, "%.9g%s", many[i - 1], i == NUMBERS ? "]]]" : i % WIDTH ? "," : between);
    }
    fputs(" , \"top_k\": 2}", out);
    fclose(out);
    return body;
}

/* The reply is checked against the same tokens sent a few at a time. */
static void pieces_land_in_their_places(void **state)
{
    const float *y = answer_piece(&expected, "outputs").data;

    (void)state;
    for (size_t first = 0; first < COUNT; first += INNER / 3) {
        struct body few = tokens_as_safetensors(many + first * WIDTH, INNER / 3, WIDTH);
        struct answer answer = post_body(moed, FORWARD, few, NULL);
        struct piece outputs = answer_piece(&answer, "outputs");
        assert_memory_equal(outputs.data, y + first * WIDTH, outputs.size);
        answer_free(answer);
    }
}

static void json_agrees_with_binary(void **state)
{
    json_t *reply = answer_json(post_body(moed, FORWARD, nested_json(), NULL));
    const json_t *outputs = json_object_get(reply, "outputs");
    float *y = calloc(NUMBERS, sizeof *y);

    (void)state;
    assert_int_equal(json_array_size(outputs), OUTER);
    assert_int_equal(json_array_size(json_array_get(outputs, 1)), INNER);
    assert_ptr_equal(flatten(outputs, y), y + NUMBERS);
    assert_memory_equal(y, answer_piece(&expected, "outputs").data, NUMBERS * sizeof *y);
    json_decref(reply);
    free(y);
}

/* Each overwrites some text, at its first place in the second half of the body. */
static void a_fault_in_any_piece_is_named(void **state)
{
    static const char *const cases[][3] = {
        {"], [", "]  [", "a comma or a ] in tokens[1]"},
        {"], [", " ,  ", "has 16 values"},
        {"], [", "],[[", "a finite number for tokens[1]["},
        {"]\n] ,\n[ [", "]   ,   [", "tokens[1] has length 34002"},
        {"]]] ,", "]]  ,", "a list for tokens[3]"},
    };

    (void)state;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct body body = nested_json();
        memcpy(strstr(body.bytes + body.size / 2, cases[i][0]), cases[i][1], strlen(cases[i][1]));
        assert_error(post_body(moed, FORWARD, body, NULL), 400, cases[i][2]);
    }
}

static void halves_agree_with_floats(void **state)
{
    const float *y = answer_piece(&expected, "outputs").data;
    size_t size = NUMBERS * sizeof(uint16_t);
    uint16_t *halves = malloc(size);

    (void)state;
    for (size_t i = 0; i < NUMBERS; i++)
        halves[i] = f32_to_bf16(many[i]);
    struct answer answer = post_tokens(FORWARD, "BF16", halves, size);
    for (size_t i = 0; i < NUMBERS; i++)
        halves[i] = f32_to_bf16(y[i]);
    assert_memory_equal(answer_piece(&answer, "outputs").data, halves, size);
    halves[NUMBERS - 2] = f32_to_bf16(INFINITY);
    assert_error(post_tokens(FORWARD, "BF16", halves, size), 400, "tokens[2][17000][6] is inf");
    answer_free(answer);
    free(halves);
}

static void fortran_order_agrees_with_c_order(void **state)
{
    size_t size = NUMBERS * sizeof(float);
    float(*columns)[INNER][OUTER] = malloc(size);

    (void)state;
    for (size_t i = 0; i < NUMBERS; i++)
        columns[i % WIDTH][i / WIDTH % INNER][i / WIDTH / INNER] = many[i];
    assert_same(post_body(moed, FORWARD, npy_body("<f4", true, "(3, 17001, 8)", columns, size),
                          WANT_SAFETENSORS),
                expected);
    columns[5][9000][2] = NAN;
    assert_error(
        post_body(moed, FORWARD, npy_body("<f4", true, "(3, 17001, 8)", columns, size), NULL), 400,
        "tokens[2][9000][5] is nan");
    free(columns);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(pieces_land_in_their_places),
        cmocka_unit_test(json_agrees_with_binary),
        cmocka_unit_test(a_fault_in_any_piece_is_named),
        cmocka_unit_test(halves_agree_with_floats),
        cmocka_unit_test(fortran_order_agrees_with_c_order),
    };

    return cmocka_run_group_tests(tests, start, stop);
}
