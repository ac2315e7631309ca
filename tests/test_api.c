/* The routes, the body formats and the errors, on the demo model: 8 wide, 8 experts, top-2. */
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/half.h"
#include "tests/support/test.h"
#include "tests/support/wire.h"

#define FORWARD          "/v1/layers/0/forward"
#define ROUTE            "/v1/layers/0/route"
#define TOKEN            "[1, -2, 0.25, 0.5, 0, 1, 0.5, -0.5]"
#define WANT_SAFETENSORS "Accept: application/x-safetensors"

enum { WIDTH = 8, TOKENS = 6, VALUES = TOKENS * WIDTH, NPY_HEADER = 128 };

static struct daemon *moed;
static float x[VALUES];     /* every float type holds these exactly */
static struct answer usual; /* the reply to x, as safetensors */

static int start(void **state)
{
    (void)state;
    moed = daemon_start(NULL);
    for (int i = 0; i < VALUES; i++)
        x[i] = (float)(i * 37 % 61 - 30) / 16;
    usual = post_body(moed, FORWARD, tokens_as_safetensors(x, TOKENS, WIDTH), NULL);
    return 0;
}

static int stop(void **state)
{
    (void)state;
    answer_free(usual);
    daemon_stop(moed);
    return 0;
}

static struct answer post_pieces(const char *path, const struct piece *pieces, size_t count)
{
    return post_body(moed, path, safetensors_body(pieces, count), NULL);
}

static void describes_itself(void **state)
{
    json_t *model = answer_json(daemon_get(moed, "/v1/model"));
    int d_model, random, tokens, bytes, servable, index, experts, top_k, d_hidden;
    const char *name, *type, *kernel, *format, *fingerprint;

    (void)state;
    assert_false(json_unpack(
        model, "{ss ss si sb si si s[s!] s[i!] s[{si si si si ss ss}!]}", "name", &name,
        "model_type", &type, "d_model", &d_model, "random_weights", &random, "max_request_tokens",
        &tokens, "max_body_bytes", &bytes, "kernels", &kernel, "servable_layers", &servable,
        "layers", "index", &index, "experts", &experts, "top_k", &top_k, "d_hidden", &d_hidden,
        "format", &format, "fingerprint", &fingerprint));
    assert_true(d_model == 8 && random && index == 0 && experts == 8 && top_k == 2);
    assert_true(tokens >= 5120 && bytes >= 4 << 20 && d_hidden == 16 && *fingerprint);
    assert_string_equal(type, "mixtral");
    assert_string_equal(format, "f32");
    assert_holds(kernel, "f32/");
    json_decref(model);

    assert_answer(daemon_get(moed, "/healthz"), 200, "ok");
    assert_answer(daemon_get(moed, "/readyz?probe=1"), 200, "ok");
    assert_answer(daemon_call(moed, "HEAD", "/healthz", NULL, NULL, 0), 200, "");
}

static void the_suggested_curl_line_works(void **state)
{
    char body[128];

    (void)state;
    assert_int_equal(sscanf(daemon_await_log(moed, FORWARD " -d '"), "%*s -d '%127[^']", body), 1);
    assert_holds(moed->log, moed->url);
    struct answer answer = daemon_post(moed, FORWARD, body);
    assert_holds(answer.head, "Server-Timing: queue;dur=");
    assert_holds(answer.head, ", compute;dur=");
    assert_answer(answer, 200, "{\"outputs\":[[");
}

static void the_formats_agree_to_the_bit(void **state)
{
    struct piece outputs = answer_piece(&usual, "outputs");
    float y[VALUES];

    (void)state;
    assert_string_equal(outputs.shape, "[6,8]");
    assert_string_equal(answer_piece(&usual, "experts").dtype, "I32");
    assert_string_equal(answer_piece(&usual, "weights").shape, "[6,2]");
    assert_same(post_body(moed, FORWARD, tokens_as_json(x, TOKENS, WIDTH), WANT_SAFETENSORS),
                usual);
    assert_same(post_body(moed, FORWARD, tokens_as_npy(x, TOKENS, WIDTH), WANT_SAFETENSORS), usual);

    json_t *reply = answer_json(post_body(moed, FORWARD, tokens_as_json(x, TOKENS, WIDTH), NULL));
    assert_ptr_equal(flatten(json_object_get(reply, "outputs"), y), y + VALUES);
    assert_memory_equal(y, outputs.data, sizeof y);
    json_decref(reply);

    struct body saved = tokens_as_npy(outputs.data, TOKENS, WIDTH);
    struct body unlabelled = tokens_as_npy(x, TOKENS, WIDTH);
    unlabelled.content_type = "Content-Type: application/x-www-form-urlencoded";
    assert_same(post_body(moed, FORWARD, unlabelled, NULL),
                (struct answer){.body = saved.bytes, .size = saved.size});
    free(saved.bytes);
}

static void accept_picks_the_reply_format(void **state)
{
    static const char *const cases[][3] = {
        {FORWARD, "Accept: */*", "x-npy"},
        {FORWARD, "Accept: text/html, Application/JSON", "json"},
        {FORWARD, "Accept: application/json, application/x-npy", "x-npy"},
        {FORWARD, "Accept: application/json;q=0.2, application/x-safetensors; q=0.7", "x-safe"},
        {FORWARD, "Accept: application/json;q=0", "x-npy"},
        {ROUTE, "Accept: */*", "json"},
        {ROUTE, WANT_SAFETENSORS, "x-safetensors"},
    };

    (void)state;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct answer answer =
            post_body(moed, cases[i][0], tokens_as_npy(x, 1, WIDTH), cases[i][1]);
        assert_holds(strstr(answer.head, "Content-Type: application/"), cases[i][2]);
        assert_answer(answer, 200, "");
    }
}

static void replies_keep_the_leading_dimensions(void **state)
{
    struct piece tokens = {"tokens", "F32", "[2,3,8]", x, sizeof x};
    struct answer answer = post_pieces(FORWARD, &tokens, 1);
    double number;

    (void)state;
    assert_string_equal(answer_piece(&answer, "outputs").shape, "[2,3,8]");
    assert_string_equal(answer_piece(&answer, "experts").shape, "[2,3,2]");
    answer_free(answer);

    json_t *flat = answer_json(daemon_post(moed, FORWARD, "{\"tokens\": " TOKEN "}"));
    json_t *deep =
        answer_json(daemon_post(moed, FORWARD, "{\"tokens\": [[" TOKEN "],[" TOKEN "]]}"));
    json_t *second = NULL;
    assert_false(json_unpack(flat, "{s[ff!]}", "weights", &number, &number));
    assert_false(json_unpack(deep, "{s[[o!][o!]!]}", "outputs", &second, &second));
    assert_true(json_equal(second, json_object_get(flat, "outputs")));
    json_decref(flat);
    json_decref(deep);
    assert_answer(post_body(moed, FORWARD, npy_body("<f4", false, "(8,)", x, 32), NULL), 200,
                  "NUMPY");
}

static void no_tokens_give_an_empty_reply(void **state)
{
    struct answer answer = post_body(moed, FORWARD, tokens_as_safetensors(x, 0, WIDTH), NULL);

    (void)state;
    assert_string_equal(answer_piece(&answer, "outputs").shape, "[0,8]");
    answer_free(answer);
    struct piece hollow = {"tokens", "F32", "[2,2,0,8]", x, 0};
    assert_answer(
        post_body(moed, FORWARD, safetensors_body(&hollow, 1), "Accept: application/json"), 200,
        "{\"outputs\":[[[],[]],[[],[]]],");
    assert_answer(daemon_post(moed, FORWARD, "{\"tokens\": [], \"experts\": [], \"weights\": []}"),
                  200, "{\"outputs\":[],\"experts\":[],\"weights\":[]}");
}

static void check_half_type(const char *dtype, uint16_t (*narrow)(float))
{
    const float *y = answer_piece(&usual, "outputs").data;
    uint16_t halves[VALUES];
    struct piece tokens = {"tokens", "", "[6,8]", halves, sizeof halves};

    snprintf(tokens.dtype, sizeof tokens.dtype, "%s", dtype);
    for (size_t i = 0; i < VALUES; i++)
        halves[i] = narrow(x[i]);
    assert_same(post_pieces(FORWARD "?dtype=f32", &tokens, 1), usual);

    struct answer answer = post_pieces(FORWARD, &tokens, 1);
    for (size_t i = 0; i < VALUES; i++)
        halves[i] = narrow(y[i]);
    assert_string_equal(answer_piece(&answer, "outputs").dtype, dtype);
    assert_string_equal(answer_piece(&answer, "weights").dtype, "F32");
    assert_memory_equal(answer_piece(&answer, "outputs").data, halves, sizeof halves);
    answer_free(answer);
}

static void outputs_have_the_float_type_of_the_tokens(void **state)
{
    double doubles[VALUES];

    (void)state;
    check_half_type("BF16", f32_to_bf16);
    check_half_type("F16", f32_to_f16);
    for (size_t i = 0; i < VALUES; i++)
        doubles[i] = x[i];
    assert_same(
        post_pieces(FORWARD, &(struct piece){"tokens", "F64", "[6,8]", doubles, sizeof doubles}, 1),
        usual);
}

static void npy_may_be_in_any_order(void **state)
{
    double transposed[WIDTH][3][2];
    uint32_t swapped[VALUES];

    (void)state;
    for (size_t i = 0; i < VALUES; i++) {
        transposed[i % WIDTH][i / WIDTH % 3][i / WIDTH / 3] = x[i];
        swapped[i] = __builtin_bswap32(f32_to_bits(x[i]));
    }
    struct body fortran = npy_body("<f8", true, "(2, 3, 8)", transposed, sizeof transposed);
    struct answer answer = post_body(moed, FORWARD, fortran, NULL);
    assert_int_equal(answer.size, NPY_HEADER + sizeof x);
    assert_memory_equal(answer.body + NPY_HEADER, answer_piece(&usual, "outputs").data, sizeof x);
    answer_free(answer);
    assert_same(post_body(moed, FORWARD, npy_body(">f4", false, "(6, 8)", swapped, sizeof swapped),
                          WANT_SAFETENSORS),
                usual);
}

static void json_may_be_saved_in_any_way(void **state)
{
    static const char *const bodies[] = {
        "\xef\xbb\xbf{\"tokens\": [" TOKEN "]}\n",
        "{\r\n\t\"tokens\" : [\r\n\t\t[\r\n1 ,\r\n-2,0.25,0.5,0,1,0.5,-0.5\r\n]\r\n\t]\r\n}\r\n",
        "{\"tokens\":[[1.0,-2E0,25e-2,0.05e+1,0.0,1.000000000000000000001,5e-1,-0.5]]}",
        "{\"top_k\": 2.0, \"weights\": null, \"\\u0074okens\": [" TOKEN "], \"experts\": null}",
    };
    struct answer clean = daemon_post(moed, FORWARD, "{\"tokens\": [" TOKEN "]}");

    (void)state;
    for (size_t i = 0; i < COUNT_OF(bodies); i++)
        assert_same(daemon_post(moed, FORWARD, bodies[i]), clean);
    answer_free(clean);
}

static void routing_can_be_posted_back(void **state)
{
    struct answer routed = post_body(moed, ROUTE, tokens_as_safetensors(x, TOKENS, WIDTH), NULL);
    struct piece pieces[] = {{"tokens", "F32", "[6,8]", x, sizeof x},
                             answer_piece(&routed, "experts"),
                             answer_piece(&routed, "weights")};
    int64_t wide[TOKENS * 2];
    char text[512];

    (void)state;
    assert_null(strstr(routed.body + 8, "outputs"));
    assert_same(post_pieces(FORWARD, pieces, 3), usual);
    for (size_t i = 0; i < COUNT_OF(wide); i++)
        wide[i] = ((const int32_t *)pieces[1].data)[i];
    pieces[1] = (struct piece){"experts", "I64", "[6,2]", wide, sizeof wide};
    assert_same(post_pieces(FORWARD, pieces, 3), usual);
    answer_free(routed);

    struct answer whole = daemon_post(moed, FORWARD, "{\"tokens\": [" TOKEN "], \"top_k\": 5}");
    routed = daemon_post(moed, ROUTE "?top_k=5", "{\"tokens\": [" TOKEN "]}");
    snprintf(text, sizeof text, "{\"tokens\": [" TOKEN "], %s", routed.body + 1);
    assert_same(daemon_post(moed, FORWARD, text), whole);
    answer_free(routed);
    answer_free(whole);
}

static void outputs_with(const char *routing, float y[WIDTH])
{
    char text[256];

    snprintf(text, sizeof text, "{\"tokens\": " TOKEN ", %s}", routing);
    json_t *reply = answer_json(daemon_post(moed, FORWARD, text));
    assert_ptr_equal(flatten(json_object_get(reply, "outputs"), y), y + WIDTH);
    json_decref(reply);
}

static void given_weights_are_used_as_they_are(void **state)
{
    float a[WIDTH] = {0}, b[WIDTH] = {0}, both[WIDTH] = {0};

    (void)state;
    outputs_with("\"experts\": [6], \"weights\": [1]", a);
    outputs_with("\"experts\": [1], \"weights\": [1]", b);
    outputs_with("\"experts\": [6, 1], \"weights\": [-0.5, 4]", both);
    assert_memory_not_equal(a, b, sizeof a);
    for (size_t i = 0; i < WIDTH; i++)
        assert_float_equal(both[i], 4 * b[i] - a[i] / 2, 1e-6);
}

static void bad_json_is_named(void **state)
{
    static const char *const cases[][2] = {
        {"", "the body is empty"},
        {"[" TOKEN "]", "not a JSON object; send {\"tokens\""},
        {"\xff\xfe{", "in UTF-8"},
        {"{}", "tokens is missing"},
        {"{\"tokens\": null}", "tokens is missing"},
        {"{tokens: []}", "at byte 1: expected a key in double quotes"},
        {"{\"tokens\": [[1, 2", "in tokens[0], but the body ends"},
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

/* Long enough to be read and printed in pieces, which begin in mid-token. */
static void long_json_agrees_with_binary(void **state)
{
    enum { COUNT = 7001 };
    float *many = random_floats(2, (size_t)COUNT * WIDTH), *y = calloc(COUNT, sizeof *y * WIDTH);
    struct answer binary =
        post_body(moed, FORWARD, tokens_as_safetensors(many, COUNT, WIDTH), NULL);
    json_t *reply = answer_json(post_body(moed, FORWARD, tokens_as_json(many, COUNT, WIDTH), NULL));
    struct body broken = tokens_as_json(many, COUNT, WIDTH);

    (void)state;
    assert_int_equal(json_array_size(json_object_get(reply, "outputs")), COUNT);
    assert_ptr_equal(flatten(json_object_get(reply, "outputs"), y), y + COUNT * WIDTH);
    assert_memory_equal(y, answer_piece(&binary, "outputs").data, sizeof *y * COUNT * WIDTH);
    *strrchr(broken.bytes, ',') = ' ';
    assert_error(post_body(moed, FORWARD, broken, NULL), 400, "a comma or a ] in tokens[7000]");
    answer_free(binary);
    json_decref(reply);
    free(many);
    free(y);
}

static void bodies_may_be_chunked(void **state)
{
    float *many = random_floats(1, (size_t)9000 * WIDTH);
    struct answer plain = post_body(moed, FORWARD, tokens_as_json(many, 9000, WIDTH), NULL);

    (void)state;
    assert_same(
        post_body(moed, FORWARD, tokens_as_json(many, 9000, WIDTH), "Transfer-Encoding: chunked"),
        plain);
    answer_free(plain);
    free(many);
}

static void a_connection_outlives_errors_and_may_be_pipelined(void **state)
{
    struct body good = tokens_as_safetensors(x, TOKENS, WIDTH);
    int fd = wire_post(moed, FORWARD, good);

    (void)state;
    assert_true(wire_send_post(fd, "/v1/layers/1/forward", good));
    assert_true(wire_send_post(fd, FORWARD "?top_k=99", good));
    assert_true(wire_send_post(fd, FORWARD, good));
    assert_same(wire_read(fd), usual);
    assert_error(wire_read(fd), 404, "no layer 1");
    assert_error(wire_read(fd), 400, "top_k is 99");
    assert_same(wire_read(fd), usual);
    assert_true(wire_send_head(fd, FORWARD, "Transfer-Encoding: chunked\r\n", 5));
    assert_error(wire_finish(fd), 400, "either Content-Length or Transfer-Encoding");
    free(good.bytes);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(describes_itself),
        cmocka_unit_test(the_suggested_curl_line_works),
        cmocka_unit_test(the_formats_agree_to_the_bit),
        cmocka_unit_test(accept_picks_the_reply_format),
        cmocka_unit_test(replies_keep_the_leading_dimensions),
        cmocka_unit_test(no_tokens_give_an_empty_reply),
        cmocka_unit_test(outputs_have_the_float_type_of_the_tokens),
        cmocka_unit_test(npy_may_be_in_any_order),
        cmocka_unit_test(json_may_be_saved_in_any_way),
        cmocka_unit_test(routing_can_be_posted_back),
        cmocka_unit_test(given_weights_are_used_as_they_are),
        cmocka_unit_test(bad_json_is_named),
        cmocka_unit_test(bad_tensors_are_named),
        cmocka_unit_test(a_body_mangled_by_curl_gets_a_hint),
        cmocka_unit_test(overflow_gets_422),
        cmocka_unit_test(wrong_addresses_are_named),
        cmocka_unit_test(long_json_agrees_with_binary),
        cmocka_unit_test(bodies_may_be_chunked),
        cmocka_unit_test(a_connection_outlives_errors_and_may_be_pipelined),
    };

    return cmocka_run_group_tests(tests, start, stop);
}
