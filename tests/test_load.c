/* moed-load against the real daemon. tests/monitoring/ looks at its traffic from the other side. */
#include <math.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "tests/support/bodies.h"
#include "tests/support/scratch.h"
#include "tests/support/test.h"

enum { EXPERTS = 8, WIDTH = 8 }; /* of the demo */

#define ONE_THREAD "--threads", "1"
#define BRIEFLY    "--duration", "0.2"

static json_t *report_of(const char *const *arguments)
{
    struct daemon *load = load_spawn(arguments);
    int code = daemon_wait(load);
    json_t *report = json_loads(daemon_log(load), 0, NULL);

    if (code != 0 || !report)
        fail_msg("moed-load exited with %d: %s", code, load->log);
    daemon_stop(load);
    return report;
}

static double number(const json_t *object, const char *key)
{
    const json_t *value = json_object_get(object, key);

    assert_true(json_is_number(value));
    return json_number_value(value);
}

static const json_t *layer_of(const json_t *report, size_t place)
{
    return json_array_get(json_object_get(report, "layers"), place);
}

static double tokens_of(const json_t *layer, size_t expert)
{
    return json_number_value(json_array_get(json_object_get(layer, "expert_tokens"), expert));
}

static void assert_counts_agree(struct daemon *daemon, const json_t *report)
{
    json_t *stats = answer_json(daemon_get(daemon, "/v1/stats"));
    size_t layers = json_array_size(json_object_get(stats, "layers"));
    const json_t *calls =
        json_object_get(report, "streams") ? json_object_get(report, "layer_calls") : report;

    assert_true(number(calls, "tokens") > 0);
    assert_int_equal(number(calls, "tokens"), number(stats, "tokens"));
    assert_int_equal(number(json_object_get(calls, "requests"), "answered"),
                     number(json_object_get(stats, "responses"), "200"));
    assert_int_equal(json_array_size(json_object_get(report, "layers")), layers);
    for (size_t i = 0; i < layers; i++) {
        assert_int_equal(number(layer_of(report, i), "index"), number(layer_of(stats, i), "index"));
        assert_true(json_equal(json_object_get(layer_of(report, i), "expert_tokens"),
                               json_object_get(layer_of(stats, i), "expert_tokens")));
    }
    json_decref(stats);
}

static void test_counts_agree_in_every_format(void **state)
{
    static const char *const wires[] = {"safetensors", "json", "npy"};

    (void)state;
    for (size_t i = 0; i < COUNT_OF(wires); i++) {
        struct daemon *daemon =
            daemon_start(LIST(scratch_path(""), "--random-weights", "--layers", "1,3", ONE_THREAD));
        json_t *report =
            report_of(LIST(daemon->url, "--format", wires[i], "--tokens", "5", BRIEFLY, "--json"));
        assert_counts_agree(daemon, report);
        assert_true(number(report, "mean_compute_ms") > 0);
        json_decref(report);
        daemon_stop(daemon);
    }
}

/* Runs moed-load with the options against a new daemon of the model, and checks its counts. */
static json_t *counted_report(const char *const *model, const char *a, const char *b, const char *c)
{
    struct daemon *daemon = daemon_start(model);
    json_t *report = report_of(LIST(daemon->url, "--duration", "0.1", "--json", a, b, c));

    assert_counts_agree(daemon, report);
    daemon_stop(daemon);
    return report;
}

static void test_counts_agree_for_streams(void **state)
{
    static const char *const kinds[] = {"--in-step", "--prompt-tokens=7", "--prefills=1",
                                        "--call=experts"};

    (void)state;
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        json_auto_t *report = counted_report(
            LIST(scratch_path(""), "--random-weights", "--layers", "1,3", ONE_THREAD),
            "--streams=5", "--think-ms=0.25", kinds[i]);
        assert_true(number(report, "generated_tokens_per_second") > 0);
        assert_true(number(json_object_get(report, "between_tokens_ms"), "p50") >= 2 * 0.25);
        assert_true(number(report, "requests_per_batch") >= 1);
    }
}

static void test_routers_get_what_else_they_need(void **state)
{
    static const char *const models[] = {"tests/fixtures/deepseek_v4", "tests/fixtures/gemma4-moe"};

    (void)state;
    for (size_t i = 0; i < COUNT_OF(models); i++) {
        const char *const *model = LIST(models[i], ONE_THREAD);
        json_decref(counted_report(model, "--tokens=3", "--format=json", NULL));
        json_decref(counted_report(model, "--streams=2", "--prompt-tokens=3", NULL));

        struct daemon *daemon = daemon_start(model);
        assert_ends(load_spawn(LIST(daemon->url, "--format=npy")), 2, "npy holds only tokens");
        daemon_stop(daemon);
    }
}

static int write_model(void **state)
{
    static const char config[] =
        "{\"model_type\": \"mixtral\", \"hidden_size\": 32, \"intermediate_size\": 16, "
        "\"num_hidden_layers\": 4, \"num_local_experts\": 100, \"num_experts_per_tok\": 6}";
    int result = scratch_create(state);

    scratch_write("config.json", config, strlen(config));
    return result;
}

static void expect_shares(const char *wire, const char *skew, const double shares[EXPERTS])
{
    struct daemon *daemon = daemon_start(LIST(ONE_THREAD));
    json_t *report = report_of(
        LIST(daemon->url, "--skew", skew, "--format", wire, "--tokens", "4000", BRIEFLY, "--json"));
    double tokens = number(report, "tokens");

    assert_counts_agree(daemon, report);
    for (size_t e = 0; e < EXPERTS; e++) /* five standard deviations */
        assert_float_equal(tokens_of(layer_of(report, 0), e) / tokens, shares[e],
                           2.5 / sqrt(tokens));
    assert_float_equal(number(layer_of(report, 0), "skew"), strtod(skew, NULL), 0.1);
    json_decref(report);
    daemon_stop(daemon);
}

static void test_the_skew_asked_for_is_the_skew_sent(void **state)
{
    double even[EXPERTS], harmonic[EXPERTS], steep[EXPERTS];

    (void)state;
    for (size_t e = 0; e < EXPERTS; e++) {
        double rank = (double)e + 1;
        even[e] = 2.0 / EXPERTS;
        harmonic[e] = 2 / rank / 2.717857;
        steep[e] = e ? 1 / (rank * rank) / 0.527422 : 1; /* expert 0 takes every token, once */
    }
    expect_shares("safetensors", "0", even);
    expect_shares("json", "1", harmonic);
    expect_shares("safetensors", "2", steep);
}

static void write_input(struct body body)
{
    scratch_write("input", body.bytes, body.size);
    free(body.bytes);
}

static void test_a_replayed_token_keeps_its_route(void **state)
{
    struct daemon *daemon = daemon_start(LIST(ONE_THREAD));
    float *x = random_floats(1, WIDTH);
    json_t *route =
        answer_json(post_body(daemon, "/v1/layers/0/route", tokens_as_json(x, 1, WIDTH), NULL));
    const struct body files[] = {
        tokens_as_npy(x, 1, WIDTH),
        safetensors_body(&(struct piece){"hidden", "F32", "[1,1,8]", x, WIDTH * sizeof *x}, 1),
    };
    float chosen[2];

    (void)state;
    flatten(json_object_get(route, "experts"), chosen);
    for (size_t i = 0; i < COUNT_OF(files); i++) {
        write_input(files[i]);
        json_t *report =
            report_of(LIST(daemon->url, "--input", scratch_path("input"), BRIEFLY, "--json"));
        const json_t *layer = layer_of(report, 0);
        assert_int_equal(tokens_of(layer, (size_t)chosen[0]), number(report, "tokens"));
        assert_int_equal(tokens_of(layer, (size_t)chosen[1]), number(report, "tokens"));
        assert_int_equal(number(layer, "idle_experts"), EXPERTS - 2);
        json_decref(report);
    }
    json_decref(route);
    free(x);
    daemon_stop(daemon);
}

static void expect_refusal(const char *url, struct body file, const char *text)
{
    write_input(file);
    assert_ends(load_spawn(LIST(url, "--input", scratch_path("input"))), 1, text);
}

static void test_a_bad_input_gets_one_line(void **state)
{
    struct daemon *daemon = daemon_start(LIST(ONE_THREAD));
    const float x[2 * WIDTH] = {[WIDTH + 3] = NAN};
    const struct piece two[] = {{"a", "F32", "[8]", x, 32}, {"b", "F32", "[8]", x, 32}};

    (void)state;
    expect_refusal(daemon->url, tokens_as_npy(x, 1, 7), "7 values, but the model takes 8");
    expect_refusal(daemon->url, tokens_as_npy(x, 0, WIDTH), "no tokens");
    expect_refusal(daemon->url, tokens_as_npy(x, 2, WIDTH), "[1][3] is nan");
    expect_refusal(daemon->url, npy_body("<f4", false, "(2, 8)", x, 40), "is the file whole?");
    expect_refusal(daemon->url, tokens_as_json(x, 1, WIDTH), "neither .npy nor");
    expect_refusal(daemon->url, safetensors_body(two, 2), "2 float tensors");
    assert_ends(load_spawn(LIST(daemon->url, "--input", scratch_path("missing"))), 1, "missing");
    daemon_stop(daemon);
}

static void test_states_must_fit_the_layers(void **state)
{
    struct daemon *daemon =
        daemon_start(LIST(scratch_path(""), "--random-weights", "--layers", "1,3", ONE_THREAD));
    const float x[3 * 32] = {0};
    const struct piece one = {"layers.1.tokens", "F32", "[1,32]", x, 128};
    const struct piece longer[] = {one, {"layers.3.tokens", "F32", "[2,32]", x, 256}};
    const struct piece narrow[] = {one, {"layers.3.tokens", "F32", "[1,8]", x, 32}};
    const struct piece both[] = {one, {"tokens", "F32", "[1,32]", x, 128}};

    (void)state;
    expect_refusal(daemon->url, npy_body("<f4", false, "(3, 1, 32)", x, sizeof x),
                   "states of 3 layers, but the model has 4, with 2 under test");
    expect_refusal(daemon->url, safetensors_body(&one, 1), "no \"layers.3.tokens\"");
    expect_refusal(daemon->url, safetensors_body(longer, 2), "2 tokens, but layers.1.tokens has 1");
    expect_refusal(daemon->url, safetensors_body(narrow, 2),
                   "layers.3.tokens: its shape is (1, 8)");
    expect_refusal(daemon->url, safetensors_body(both, 2), "keep one kind");
    daemon_stop(daemon);
}

static void test_states_must_hold_what_the_router_reads(void **state)
{
    struct daemon *daemon = daemon_start(LIST("tests/fixtures/deepseek_v4", ONE_THREAD));
    const size_t width = 20;
    float *x = random_floats(1, width);
    const int32_t ids[] = {1 << 30, 0};
    const struct piece tokens = {"tokens", "F32", "[1,20]", x, width * sizeof *x};
    const struct piece unknown[] = {tokens, {"token_ids", "I32", "[1]", ids, 4}};
    const struct piece two[] = {tokens, {"token_ids", "I32", "[2]", ids, 8}};

    (void)state;
    expect_refusal(daemon->url, safetensors_body(&tokens, 1), "no \"token_ids\", which layer 0");
    expect_refusal(daemon->url, safetensors_body(unknown, 2), "is 1073741824, but the vocabulary");
    expect_refusal(daemon->url, safetensors_body(two, 2), "2 token_ids for 1 tokens");
    free(x);
    daemon_stop(daemon);
}

static void test_a_bad_earlier_report_gets_one_line(void **state)
{
    static const char *const cases[][2] = {
        {"layer calls", "not a report"},
        {"{\"steps\": []}", "the report of a sweep"},
        {"{\"layers\": [{\"index\": 5, \"expert_tokens\": [1]}]}", "no tokens for any layer"},
        {"{\"layers\": [{\"index\": 0, \"expert_tokens\": [1]}]}", "but the daemon's has 8"},
        {"{\"layers\": [{\"index\": 0, \"expert_tokens\": [1,1,-1,1,1,1,1,1]}]}", "expert 2 of"},
    };
    struct daemon *daemon = daemon_start(LIST(ONE_THREAD));

    (void)state;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        scratch_write("earlier", cases[i][0], strlen(cases[i][0]));
        assert_ends(load_spawn(LIST(daemon->url, "--compare", scratch_path("earlier"))), 1,
                    cases[i][1]);
    }
    daemon_stop(daemon);
}

static void test_misuse_gets_one_line(void **state)
{
    struct daemon *daemon = daemon_start(LIST(ONE_THREAD, "--max-body-mb", "1"));
    const char *url = daemon->url;

    (void)state;
    assert_ends(load_spawn(NULL), 2, "no URL");
    assert_ends(load_spawn(LIST(url, "--rate", "fast")), 2, "--rate takes a number");
    assert_ends(load_spawn(LIST(url, "--duration", "0")), 2, "above 0");
    assert_ends(load_spawn(LIST(url, "--layer", "x")), 2, "a number or all");
    assert_ends(load_spawn(LIST(url, "--skew", "1", "--format", "npy")), 2, "npy holds only");
    assert_ends(load_spawn(LIST(url, "--sweep", "--rate", "5")), 2, "leave out --rate");
    assert_ends(load_spawn(LIST(url, "--tokens", "1000000")), 2, "takes at most");
    assert_ends(load_spawn(LIST(url, "--streams=1", "--rate=5")), 2, "their own pace");
    assert_ends(load_spawn(LIST(url, "--streams=1", "--tokens=5")), 2, "use --prompt-tokens");
    assert_ends(load_spawn(LIST(url, "--think-ms=1")), 2, "the pause of --streams");
    assert_ends(load_spawn(LIST(url, "--streams=1", "--prompt-tokens=1000000")), 2,
                "--prompt-tokens is 1000000, but");
    assert_ends(load_spawn(LIST(url, "--layer", "5")), 1, "no layer 5");
    assert_ends(load_spawn(LIST(url, "--tokens", "20000", "--format", "json")), 1, "HTTP 413");
    daemon_stop(daemon);
}

static void test_a_key_and_a_unix_socket(void **state)
{
    char socket[128], url[160];

    (void)state;
    snprintf(socket, sizeof socket, "%s", scratch_path("socket"));
    struct daemon *daemon = daemon_start(LIST("MOED_API_KEY=secret", "--unix", socket, ONE_THREAD));
    assert_ends(load_spawn(LIST("--unix", socket)), 1, "an API key is needed");
    assert_ends(load_spawn(LIST("MOED_API_KEY=wrong", "--unix", socket)), 1, "key was refused");
    snprintf(url, sizeof url, "unix://%s", socket);
    json_decref(report_of(LIST("MOED_API_KEY=secret", url, BRIEFLY, "--json")));
    scratch_write("key", "secret\r\n", 8);
    json_decref(report_of(
        LIST("--api-key-file", scratch_path("key"), "--unix", socket, BRIEFLY, "--json")));
    daemon_stop(daemon);
    assert_ends(load_spawn(LIST("--unix", socket)), 1, socket);
}

static void test_a_loading_daemon_is_waited_for(void **state)
{
    struct daemon *daemon = daemon_launch(LIST("preset:granite-3.1-1b-a400m", ONE_THREAD));

    (void)state;
    json_decref(report_of(LIST(daemon->url, BRIEFLY, "--json")));
    daemon_stop(daemon);
}

static void test_a_proxy_in_the_environment_is_not_used(void **state)
{
    struct daemon *daemon = daemon_start(LIST(ONE_THREAD));

    (void)state;
    json_decref(report_of(LIST("ALL_PROXY=no://such", daemon->url, BRIEFLY, "--json")));
    daemon_stop(daemon);
}

static void expect_text(const char *const *arguments, const char *const *parts)
{
    struct daemon *load = load_spawn(arguments);

    assert_int_equal(daemon_wait(load), 0);
    while (*parts)
        assert_holds(daemon_log(load), *parts++);
    daemon_stop(load);
}

static void test_reports_in_text(void **state)
{
    struct daemon *daemon =
        daemon_start(LIST(scratch_path(""), "--random-weights", "--layers", "0-3", ONE_THREAD));
    const char *url = daemon->url;

    (void)state;
    expect_text(LIST(url, BRIEFLY, "--skew", "16"),
                LIST("4 layers in turn", "0 failed", "capacity factor", "    3        0     16.67",
                     "│██████ "));
    expect_text(LIST(url, "--layer", "2", "--sweep", "--duration", "0.05", "--p99-ms", "0.001"),
                LIST("layer 2", "flat out", "no rate tried kept p99 within 0.001 ms"));
    expect_text(LIST(url, "--streams=2", "--sweep", "--duration=0.05", "--p99-ms=60000"),
                LIST("up to 2 streams", "within 60000 ms between tokens: at least 2"));

    /* With this skew the first six experts take every token. */
    char earlier[512] = "{\"layers\": [{\"index\": 3, \"expert_tokens\": [0, 1, 1, 1, 1, 1";
    for (size_t e = 6, at = strlen(earlier); e < 100; e++)
        at += (size_t)snprintf(earlier + at, sizeof earlier - at, e < 99 ? ", 0" : ", 5]}]}");
    scratch_write("earlier", earlier, strlen(earlier));
    expect_text(
        LIST(url, BRIEFLY, "--streams=2", "--prompt-tokens=3", "--prefills=1", "--skew=16",
             "--compare", scratch_path("earlier")),
        LIST("for each user", "between tokens  p50", "first token     p50", "prefills  ",
             "layer calls", "mean batch",
             "    3  50.0%       99    0        0     0.0%  16.7%       99    50.0%   0.0%"));
    daemon_stop(daemon);
}

static double tokens_served(struct daemon *daemon)
{
    json_auto_t *stats = answer_json(daemon_get(daemon, "/v1/stats"));
    return number(stats, "tokens");
}

/* The daemon freezes after a few requests, and stays frozen for the rest of the run. */
static void test_a_frozen_daemon_shows_in_the_text(void **state)
{
    struct daemon *daemon = daemon_start(LIST(ONE_THREAD));
    struct daemon *load = load_spawn(LIST(daemon->url, "--rate", "500", "--concurrency", "2",
                                          "--duration", "1.5", "--timeout", "1"));

    (void)state;
    while (tokens_served(daemon) < 10)
        continue;
    assert_int_equal(kill(daemon->pid, SIGSTOP), 0);
    int code = daemon_wait(load);
    assert_int_equal(kill(daemon->pid, SIGCONT), 0);

    assert_int_equal(code, 1);
    assert_holds(daemon_log(load), "timed out)");
    assert_true(strtod(daemon_await_log(load, "p50 >=") + strlen("p50 >="), NULL) > 200);
    daemon_stop(load);
    daemon_stop(daemon);
}

/* Sends the signal to the daemon or to moed-load, once a rate has met the target. */
static void expect_no_highest_rate(int signal, const char *reason)
{
    struct daemon *daemon = daemon_start(LIST(ONE_THREAD));
    struct daemon *load =
        load_spawn(LIST(daemon->url, "--sweep", "--duration", "0.2", "--p99-ms", "5000"));

    daemon_await_log(load, "█");
    assert_int_equal(kill(signal == SIGINT ? load->pid : daemon->pid, signal), 0);
    assert_int_equal(daemon_wait(load), 1);
    assert_null(strstr(daemon_log(load), "highest rate"));
    assert_holds(daemon_log(load), reason);
    daemon_stop(load);
    if (signal != SIGINT)
        assert_int_equal(daemon_wait(daemon), 0);
    daemon_stop(daemon);
}

static void test_an_unfinished_sweep_has_no_highest_rate(void **state)
{
    (void)state;
    expect_no_highest_rate(SIGTERM, "the sweep did not finish: ");
    expect_no_highest_rate(SIGINT, "the sweep did not finish: it was interrupted");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_counts_agree_in_every_format),
        cmocka_unit_test(test_counts_agree_for_streams),
        cmocka_unit_test(test_routers_get_what_else_they_need),
        cmocka_unit_test(test_the_skew_asked_for_is_the_skew_sent),
        cmocka_unit_test(test_a_replayed_token_keeps_its_route),
        cmocka_unit_test(test_a_bad_input_gets_one_line),
        cmocka_unit_test(test_states_must_fit_the_layers),
        cmocka_unit_test(test_states_must_hold_what_the_router_reads),
        cmocka_unit_test(test_a_bad_earlier_report_gets_one_line),
        cmocka_unit_test(test_misuse_gets_one_line),
        cmocka_unit_test(test_a_key_and_a_unix_socket),
        cmocka_unit_test(test_a_loading_daemon_is_waited_for),
        cmocka_unit_test(test_a_proxy_in_the_environment_is_not_used),
        cmocka_unit_test(test_reports_in_text),
        cmocka_unit_test(test_a_frozen_daemon_shows_in_the_text),
        cmocka_unit_test(test_an_unfinished_sweep_has_no_highest_rate),
    };
    return cmocka_run_group_tests(tests, write_model, scratch_remove);
}
