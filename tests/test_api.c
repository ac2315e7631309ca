/* The routes and the body formats, on the demo model: 8 wide, 8 experts, top-2. */
#include <stdlib.h>
#include <string.h>

#include "base/half.h"
#include "tests/support/demo.h"
#include "tests/support/wire.h"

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

/* Returns the layer's ETag header, quotes included, for the caller to free. */
static char *etag_from(struct daemon *daemon, const char *path)
{
    struct answer answer = daemon_get(daemon, path);

    assert_holds(answer.head, "\r\nETag: \"");
    const char *value = strstr(answer.head, "ETag: ") + strlen("ETag: ");
    char *tag = strndup(value, strcspn(value, "\r"));
    json_t *layer = answer_json(answer);
    assert_string_equal(json_string_value(json_object_get(layer, "etag")), tag);
    assert_string_equal(tag + 1 + strspn(tag + 1, "0123456789abcdef"), "\"");
    json_decref(layer);
    return tag;
}

static void if_match_guards_every_post_to_a_layer(void **state)
{
    static const struct {
        const char *path, *body;
    } posts[] = {
        {FORWARD, "{\"tokens\": " TOKEN "}"},
        {ROUTE, "{\"tokens\": " TOKEN "}"},
        {"/v2/models/layer-0/infer", "{\"inputs\": [{\"name\": \"tokens\", \"datatype\": \"FP32\", "
                                     "\"shape\": [8], \"data\": " TOKEN "}]}"},
    };
    static const struct {
        const char *before, *after; /* around the tag's hex digits */
        long code;
        const char *text;
    } cases[] = {
        {"\"", "\"", 200, "weights"},
        {"\"a,b\", W/\"c\" ,,\t\"", "\" , \"d\"", 200, "weights"},
        {"\"a\"\r\nif-match: \"", "\"", 200, "weights"},
        {"*\r\nX-Unused: ", "", 200, "weights"},
        {"\"a\"\r\nX-Unused: \"", "\"", 412, "other weights"},
        {"\"a,*,b\"\r\nX-Unused: ", "", 412, "other weights"},
        {"\"", "0\"", 412, "has the ETag"},
        {"W/\"", "\"", 412, "without W/"},
        {"", "", 412, "with its quotes"},
        {"\"", "", 412, "with its quotes"},
    };
    char *tag = etag_from(moed, "/v1/layers/0"), headers[256];

    (void)state;
    for (size_t p = 0; p < COUNT_OF(posts); p++) {
        for (size_t c = 0; c < COUNT_OF(cases); c++) {
            int fd = wire_connect(moed);
            snprintf(headers, sizeof headers, "If-Match: %s%.*s%s\r\n", cases[c].before,
                     (int)strlen(tag) - 2, tag + 1, cases[c].after);
            assert_true(wire_send_head(fd, posts[p].path, headers, strlen(posts[p].body)));
            assert_true(wire_send_text(fd, posts[p].body));
            assert_answer(wire_finish(fd), cases[c].code, cases[c].text);
        }
    }
    assert_error(daemon_call(moed, "POST", "/v1/layers/9/forward", LIST("If-Match: *"), "{}", 2),
                 404, "no layer 9");
    free(tag);
}

static void an_etag_outlives_a_restart_but_not_a_change_of_model(void **state)
{
    struct daemon *same = daemon_start(LIST("--weights", "bf16"));
    struct daemon *other = daemon_start(LIST(SLOW_MODEL));
    char *tag = etag_from(moed, "/v1/layers/0"), header[128];
    const char *body = "{\"tokens\": []}";

    (void)state;
    snprintf(header, sizeof header, "If-Match: %s", tag);
    assert_answer(daemon_call(same, "POST", FORWARD, LIST(header), body, strlen(body)), 200, "");
    assert_error(daemon_call(other, "POST", FORWARD, LIST(header), body, strlen(body)), 412, tag);
    assert_error(daemon_call(other, "GET", "/v1/layers/0", LIST(header), NULL, 0), 412, tag);
    free(tag);
    daemon_stop(same);
    daemon_stop(other);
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
        cmocka_unit_test(bodies_may_be_chunked),
        cmocka_unit_test(if_match_guards_every_post_to_a_layer),
        cmocka_unit_test(an_etag_outlives_a_restart_but_not_a_change_of_model),
        cmocka_unit_test(a_connection_outlives_errors_and_may_be_pipelined),
    };

    return cmocka_run_group_tests(tests, demo_start, demo_stop);
}
