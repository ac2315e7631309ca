/* What is wrong with a request is named, on the demo model: 8 wide, 8 experts, top-2. */
#include <math.h>
#include <string.h>

#include "base/half.h"
#include "tests/support/demo.h"

static void bad_json_is_named(void **state)
{
    static const char *const cases[][2] = {
        {"", "the body is empty"},
        {"[" TOKEN "]", "not a JSON object; send {\"tokens\""},
        {"\xff\xfe{", "in UTF-8"},
        {"{}", "tokens is missing"},
        {"{\"tokens\": null}", "tokens is missing"},
        {"{tokens: []}", "at byte 1: expected a key in double quotes"},
        {"{\"tokens\": [[1, 2", "in tokens[0], but the text ends"},
        {"{\"tokens\": [" TOKEN ",]}", "expected a list for tokens[1]"},
        {"{\"tokens\": []} x", "expected the body's end"},
        {"{\"tokens\": 5}", "tokens has shape []; layer 0 takes [..., 8]"},
        {"{\"tokens\": [[1, \"2\"]]}", "number for tokens[0][1], but found '\"2\"'"},
        {"{\"tokens\": [" TOKEN ", [1, NaN]]}", "finite number for tokens[1][1], but found 'NaN'"},
        {"{\"tokens\": [[1, 2, -1e39]]}", "tokens[0][2] is -1e39, which is not finite in f32"},
        {"{\"tokens\": [" TOKEN ", [1,2,3,4,5,6,7]]}", "tokens[1] has 7 values; layer 0 takes 8"},
        {"{\"tokens\": [1,2,3,4,5,6,7,8,9]}", "tokens has 9 values; layer 0 takes 8"},
        {"{\"tokens\": [[" TOKEN "], []]}", "tokens[1] has length 0, but those before it have 1"},
        {"{\"tokens\": [[[[[[[[[1]]]]]]]]]}", "more than 8 dimensions"},
        {"{\"tokens\": [], \"tokens\": []}", "tokens is given twice"},
        {"{\"tokens\": [], \"topk\": 1}", "unknown key \"topk\""},
        {"{\"tokens\": [], \"top_k\": 9}", "top_k is 9; layer 0 takes a whole number from 1 to 8"},
        {"{\"tokens\": [], \"top_k\": 0}", "top_k is 0"},
        {"{\"tokens\": [], \"top_k\": 1.5}", "top_k is 1.5"},
        {"{\"tokens\": [], \"top_k\": [1, 2]}", "top_k must be one number"},
        {"{\"tokens\": [], \"experts\": []}", "weights is missing"},
        {"{\"tokens\": [], \"experts\": [], \"weights\": [], \"top_k\": 1}", "either top_k, or"},
#define ROUTING(experts, weights) \
    "{\"tokens\": [" TOKEN "], \"experts\": " experts ", \"weights\": " weights "}"
        {ROUTING("[[3, 3]]", "[[1, 1]]"), "experts[0][1] repeats expert 3"},
        {ROUTING("[[3, 8]]", "[[1, 1]]"), "experts[0][1] is 8; layer 0 has experts 0 to 7"},
        {ROUTING("[[-1]]", "[[1]]"), "experts[0][0] is -1"},
        {ROUTING("[[0.5]]", "[[1]]"), "experts[0][0] is 0.5"},
        {ROUTING("[[1]]", "[[1e39]]"), "weights[0][0] is 1e39"},
        {ROUTING("[[1, 2]]", "[[1]]"), "experts has shape [1, 2], but weights has [1, 1]"},
        {ROUTING("[[1], [2]]", "[[1], [1]]"), "needs a row for each token"},
        {ROUTING("[[]]", "[[]]"), "gives a token 0 experts"},
    };

    (void)state;
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_error(daemon_post(moed, FORWARD, cases[i][0]), 400, cases[i][1]);
    assert_error(daemon_post(moed, FORWARD "?dtype=f64", "{}"), 400, "?dtype takes f32");
}

static void bad_tensors_are_named(void **state)
{
    const float with_nan[16] = {[13] = NAN};
    const double too_large[8] = {[2] = 1e300};
    const struct {
        struct piece piece;
        const char *message;
    } cases[] = {
        {{"tokens", "F32", "[2,8]", with_nan, 64}, "tokens[1][5] is nan"},
        {{"tokens", "F64", "[8]", too_large, 64}, "tokens[2] is 1e+300, which is not finite"},
        {{"tokens", "F32", "[4,4]", x, 64}, "tokens has shape [4, 4]; layer 0 takes [..., 8]"},
        {{"tokens", "I32", "[2,8]", x, 64}, "tokens must be F32, BF16, F16 or F64, not I32"},
        {{"tokens", "BOOL", "[8,8]", x, 64}, "tokens is BOOL"},
        {{"hidden", "F32", "[2,8]", x, 64}, "unknown key \"hidden\""},
        {{"tokens", "F32", "[3,8]", x, 64}, "disagrees with its shape"},
    };

    (void)state;
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_error(post_pieces(FORWARD, &cases[i].piece, 1), 400, cases[i].message);
    assert_error(post_body(moed, FORWARD, npy_body("<i8", false, "(8,)", x, 64), NULL), 400,
                 "dtype is '<i8'");
    assert_error(post_body(moed, FORWARD, npy_body("<f4", false, "(3, 8)", x, 64), NULL), 400,
                 "64 bytes of data, which disagrees with its shape (3, 8)");
}

static void a_body_mangled_by_curl_gets_a_hint(void **state)
{
    struct body bodies[] = {tokens_as_npy(x, TOKENS, WIDTH),
                            tokens_as_safetensors(x, TOKENS, WIDTH),
                            tokens_as_safetensors(x, TOKENS, WIDTH)};

    (void)state;
    bodies[2].content_type = "Content-Type: application/x-www-form-urlencoded";
    for (size_t i = 0; i < COUNT_OF(bodies); i++) {
        bodies[i].size = strlen(bodies[i].bytes); /* -d stops at a NUL */
        assert_error(post_body(moed, FORWARD, bodies[i], NULL), 400, "--data-binary");
    }
}

static void overflow_gets_422(void **state)
{
    uint16_t halves[WIDTH];

    (void)state;
    assert_error(daemon_post(moed, FORWARD, "{\"tokens\": [[" TOKEN ", [1e30,1e30,0,0,0,0,0,0]]]}"),
                 422, "tokens[0][1] overflows");
    for (size_t i = 0; i < WIDTH; i++)
        halves[i] = f32_to_f16(x[i] * 16384);
    struct piece tokens = {"tokens", "F16", "[8]", halves, sizeof halves};
    assert_error(post_pieces(FORWARD, &tokens, 1), 422, "overflows F16; ask for ?dtype=f32");
    assert_answer(post_pieces(FORWARD "?dtype=f32", &tokens, 1), 200, "");
}

static void wrong_addresses_are_named(void **state)
{
    struct answer answer = daemon_get(moed, FORWARD);

    (void)state;
    assert_holds(answer.head, "Allow: POST");
    assert_error(answer, 405, "takes POST, not GET");
    assert_error(daemon_post(moed, "/healthz", "x"), 405, "takes GET");
    assert_error(daemon_get(moed, "/v1/%22%ff%0a"), 404, "nothing at /v1/\"??");
    assert_error(daemon_post(moed, "/v1/layers/4294967296/route", "{}"), 404, "loaded are 0");
    assert_error(daemon_post(moed, "/v1/layers/-0/route", "{}"), 404, "no layer -0");
    assert_error(post_body(moed, FORWARD, tokens_as_npy(x, 1, WIDTH), "Content-Encoding: gzip"),
                 415, "gzip");
}

static void wrong_queries_are_named(void **state)
{
    static const char *const cases[][2] = {
        {FORWARD "?topk=3", "unknown query parameter \"topk\"; this path takes: dtype top_k"},
        {ROUTE "?top_k=3&TOP_K=4", "unknown query parameter \"TOP_K\""},
        {"/v2/models/layer-0/infer?x", "unknown query parameter \"x\""},
        {FORWARD "?top_k", "?top_k needs a value"},
        {FORWARD "?top_k=3&top_k=3", "?top_k is given twice"},
        {FORWARD "?top_k=many", "?top_k takes a number"},
    };

    (void)state;
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_error(daemon_post(moed, cases[i][0], "{\"tokens\": []}"), 400, cases[i][1]);
    assert_error(daemon_get(moed, "/metrics?expert=false"), 400, "takes: experts");
    assert_error(daemon_get(moed, "/v1/stats?layer=0"), 400, "takes none");
    assert_answer(daemon_post(moed, FORWARD "?&dtype=f32&top_k=3&", "{\"tokens\": []}"), 200, "");
    assert_answer(daemon_get(moed, "/?from=a-link"), 200, "<!doctype html>");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(bad_json_is_named),
        cmocka_unit_test(bad_tensors_are_named),
        cmocka_unit_test(a_body_mangled_by_curl_gets_a_hint),
        cmocka_unit_test(overflow_gets_422),
        cmocka_unit_test(wrong_addresses_are_named),
        cmocka_unit_test(wrong_queries_are_named),
    };

    return cmocka_run_group_tests(tests, demo_start, demo_stop);
}
