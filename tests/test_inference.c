/* The bodies of /v2, on the demo model. python/tests/ has NVIDIA's clients try them too. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/support/daemon.h"
#include "tests/support/test.h"

#define INFER       "/v2/models/layer-0/infer"
#define JSON_LENGTH "Inference-Header-Content-Length: "
#define TOKEN       "[1, -2, 0.25, 0.5, 0, 1, 0.5, -0.5]"

/* The requests here have ' for ". */
#define INPUT(members)   "{'inputs': [{'name': 'tokens', 'datatype': 'FP32', " members "}]"
#define IN_JSON          INPUT("'shape': [1, 8], 'data': " TOKEN)
#define IN_BINARY(bytes) INPUT("'shape': [1, 8], 'parameters': {'binary_data_size': " #bytes "}")

static const float token[] = {1, -2, 0.25F, 0.5F, 0, 1, 0.5F, -0.5F};
static struct daemon *moed;
static json_t *expected; /* the token's reply from /v1 */

static int start(void **state)
{
    (void)state;
    moed = daemon_start(NULL);
    expected = answer_json(daemon_post(moed, "/v1/layers/0/forward", "{\"tokens\": " TOKEN "}"));
    return 0;
}

static int stop(void **state)
{
    (void)state;
    json_decref(expected);
    daemon_stop(moed);
    return 0;
}

/* The JSON is followed by so many of the token's bytes. */
static struct answer infer(const char *json, size_t binary_bytes)
{
    char body[8192], header[64];
    size_t size = strlen(json);

    for (size_t i = 0; i < size; i++)
        body[i] = (char)(json[i] == '\'' ? '"' : json[i]);
    memcpy(body + size, token, binary_bytes);
    snprintf(header, sizeof header, JSON_LENGTH "%zu", size);
    return daemon_call(moed, "POST", INFER, binary_bytes ? LIST(header) : NULL, body,
                       size + binary_bytes);
}

static void assert_as_v1(struct answer answer, size_t output_count)
{
    json_t *reply = answer_json(answer), *outputs = json_object_get(reply, "outputs");

    assert_int_equal(json_array_size(outputs), output_count);
    for (size_t i = 0; i < output_count; i++) {
        const json_t *output = json_array_get(outputs, i);
        const char *name = json_string_value(json_object_get(output, "name"));
        assert_true(json_equal(json_object_get(output, "data"), json_object_get(expected, name)));
    }
    json_decref(reply);
}

static void every_spelling_gives_what_v1_gives(void **state)
{
    (void)state;
    assert_as_v1(infer(IN_JSON "}", 0), 3);
    assert_as_v1(infer(IN_BINARY(32) "}", sizeof token), 3);
    assert_as_v1(infer(INPUT("'shape': [1, 1, 8], 'data': [[" TOKEN "]]") "}", 0), 3);
    assert_as_v1(
        infer("{'model_name': 'x', 'id': null, 'outputs': [], 'inputs': [{'data': " TOKEN
              ", 'shape': [8], 'parameters': null, 'datatype': 'FP64', 'name': 'tokens'}]}",
              0),
        3);
}

static void a_raw_body_is_the_tokens(void **state)
{
    struct answer answer = daemon_call(moed, "POST", INFER, LIST(JSON_LENGTH "0"), token, 32);
    float outputs[8];

    (void)state;
    assert_holds(answer.head, JSON_LENGTH);
    size_t at = strtoul(strstr(answer.head, JSON_LENGTH) + strlen(JSON_LENGTH), NULL, 10);
    assert_int_equal(answer.size, at + sizeof outputs + sizeof(int32_t[2]) + sizeof(float[2]));
    memcpy(outputs, answer.body + at, sizeof outputs);
    for (size_t i = 0; i < COUNT_OF(outputs); i++)
        assert_true(outputs[i] == (float)json_number_value(
                                      json_array_get(json_object_get(expected, "outputs"), i)));
    answer_free(answer);
    assert_error(daemon_call(moed, "POST", INFER, LIST(JSON_LENGTH "0"), token, 28), 400,
                 "tokens has 28 bytes");
}

static json_int_t tokens_run(void)
{
    json_t *stats = answer_json(daemon_get(moed, "/v1/stats"));
    json_int_t tokens = json_integer_value(json_object_get(stats, "tokens"));

    json_decref(stats);
    return tokens;
}

static void asking_for_the_routing_runs_no_expert(void **state)
{
    json_int_t before = tokens_run();

    (void)state;
    assert_as_v1(infer(IN_JSON ", 'outputs': [{'name': 'weights'}, {'name': 'experts'}]}", 0), 2);
    assert_int_equal(tokens_run(), before);
    assert_as_v1(infer(IN_JSON ", 'outputs': [{'name': 'outputs'}]}", 0), 1);
    assert_int_equal(tokens_run(), before + 1);
}

static void the_id_comes_back_up_to_its_limit(void **state)
{
    char id[4096] = "", json[sizeof id + 256];

    (void)state;
    memset(id, 'x', 4094);
    snprintf(json, sizeof json, IN_JSON ", 'id': '%s'}", id);
    assert_answer(infer(json, 0), 200, id);
    snprintf(json, sizeof json, IN_JSON ", 'id': '%sx'}", id);
    assert_error(infer(json, 0), 400, "longer than 4096 bytes");
}

static void bad_requests_are_named(void **state)
{
    static const struct {
        const char *json;
        size_t binary_bytes;
        const char *message;
    } cases[] = {
        {"", 0, "the body is empty"},
        {"{'tokens': " TOKEN "}", 0, "tokens is missing from inputs"},
        {"{'inputs': {}}", 0, "a list of inputs"},
        {"{'inputs': [{}]}", 0, "an input has no name"},
        {"{'inputs': [{'name': 'INPUT0'}]}", 0, "unknown key \"INPUT0\""},
        {"{'inputs': [{'name': 'tokens', 'datatype': 'BYTES'}]}", 0, "needs the datatype"},
        {INPUT("'shape': [-1, 8], 'data': " TOKEN) "}", 0, "none negative"},
        {INPUT("'shape': [2, 8], 'data': " TOKEN) "}", 0, "but its data has [8]"},
        {INPUT("'shape': [8, 1], 'data': [" TOKEN "]") "}", 0, "but its data has [1, 8]"},
        {INPUT("'shape': [2, 4], 'data': " TOKEN) "}", 0, "layer 0 takes [..., 8]"},
        {INPUT("'shape': [8], 'data': " TOKEN "]") "}", 0, "the end of data"},
        {INPUT("'shape': [8], 'data': ['1']") "}", 0, "a whole list of numbers"},
        {INPUT("'shape': [8], 'data': [1, NaN]") "}", 0, "tokens[1]"},
        {INPUT("'shape': [8], 'parameters': {'shared_memory_region': 'r'}") "}", 0,
         "shared memory"},
        {IN_BINARY(32) "}", 0, "has only 0 more"},
        {IN_BINARY(32) "}", 31, "has only 31 more"},
        {IN_BINARY(16) "}", 16, "not the size of FP32 [1, 8]"},
        {IN_BINARY(-32) "}", 32, "not the size of FP32 [1, 8]"},
        {IN_JSON "}", 4, "last 4 bytes belong to no input"},
        {IN_JSON "} x", 0, "the end of the JSON"},
        {IN_JSON ", 'id': 7}", 0, "id must be a string"},
        {IN_JSON ", 'parameters': {'top_k': 1}}", 0, "top_k is an input"},
        {IN_JSON ", 'parameters': {'binary_data_output': 1}}", 0, "must be true or false"},
        {IN_JSON ", 'outputs': [{'name': 'logits'}]}", 0, "outputs[0] must be named"},
        {IN_JSON ", 'outputs': [{'name': 'experts'}, {'name': 'experts'}]}", 0, "asked for twice"},
    };

    (void)state;
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_error(infer(cases[i].json, cases[i].binary_bytes), 400, cases[i].message);
    assert_error(daemon_call(moed, "POST", INFER, LIST(JSON_LENGTH "3"), "{}", 2), 400,
                 "but the body has 2 bytes");
}

/* KServe's client reads these members, and takes a reply without them for a no. */
static void health_replies_are_those_of_the_protocol(void **state)
{
    static const char *const replies[][2] = {
        {"/v2/health/live", "{\"live\": true}"},
        {"/v2/health/ready", "{\"ready\": true}"},
        {"/v2/models/layer-0/ready", "{\"name\": \"layer-0\", \"ready\": true}"},
        {"/v2/models/layer-0/versions/1/ready", "{\"name\": \"layer-0\", \"ready\": true}"},
    };

    (void)state;
    for (size_t i = 0; i < COUNT_OF(replies); i++) {
        json_auto_t *given = answer_json(daemon_get(moed, replies[i][0]));
        json_auto_t *wanted = json_loads(replies[i][1], 0, NULL);
        assert_true(json_equal(given, wanted));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_spelling_gives_what_v1_gives),
        cmocka_unit_test(a_raw_body_is_the_tokens),
        cmocka_unit_test(asking_for_the_routing_runs_no_expert),
        cmocka_unit_test(the_id_comes_back_up_to_its_limit),
        cmocka_unit_test(bad_requests_are_named),
        cmocka_unit_test(health_replies_are_those_of_the_protocol),
    };

    return cmocka_run_group_tests(tests, start, stop);
}
