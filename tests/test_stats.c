/* What /v1/stats and /metrics count, and what they leave out. */
#include <string.h>

#include "tests/support/daemon.h"
#include "tests/support/test.h"

#define FORWARD "/v1/layers/0/forward"
#define TOKEN   "[1, 2, 3, 4, 5, 6, 7, 8]"

static void assert_member(const json_t *object, const char *key, const char *expected)
{
    char text[256] = "";

    json_dumpb(json_object_get(object, key), text, sizeof text - 1, JSON_COMPACT | JSON_ENCODE_ANY);
    assert_string_equal(text, expected);
}

/* Three tokens are answered, in two requests; the rest must leave the experts' counts alone. */
static int send_a_mixture(void **state)
{
    struct daemon *daemon = *state = daemon_start(NULL);

    assert_answer(daemon_post(daemon, FORWARD,
                              "{\"tokens\": [" TOKEN ", " TOKEN "], \"experts\": [[0, 7], [7, 2]], "
                              "\"weights\": [[1, 1], [1, 1]]}"),
                  200, "outputs");
    assert_answer(
        daemon_post(daemon, FORWARD, "{\"tokens\": " TOKEN ", \"experts\": [7], \"weights\": [1]}"),
        200, "outputs");
    assert_answer(daemon_post(daemon, FORWARD, "{\"tokens\": []}"), 200, "outputs");
    assert_answer(daemon_post(daemon, "/v1/layers/0/route", "{\"tokens\": " TOKEN "}"), 200, "");
    assert_error(daemon_post(daemon, FORWARD, "{\"tokens\": [1]}"), 400, "");
    assert_error(daemon_post(daemon, FORWARD, "{\"tokens\": [1e30, 0, 0, 0, 0, 0, 0, 1e30]}"), 422,
                 "");
    assert_error(daemon_get(daemon, "/nothing"), 404, "");
    return 0;
}

static int stop(void **state)
{
    daemon_stop(*state);
    return 0;
}

static void test_stats_count_answered_forwards(void **state)
{
    json_t *stats = answer_json(daemon_get(*state, "/v1/stats"));

    assert_member(stats, "layers",
                  "[{\"index\":0,\"tokens\":3,\"expert_tokens\":[1,0,1,0,0,0,0,3]}]");
    assert_member(stats, "tokens", "3");
    assert_member(stats, "responses", "{\"200\":3,\"400\":1,\"422\":1}");
    assert_member(json_object_get(stats, "queue"), "tokens", "0");
    assert_member(json_object_get(stats, "latency_seconds"), "count", "3");

    const json_t *batches = json_object_get(stats, "batch_tokens");
    assert_member(batches, "counts", "[3,1,0,0,0,0,0,0,0,0,0,0,0,0]");
    assert_member(batches, "sum", "5.0");
    assert_member(batches, "p50", "1.0");
    assert_member(stats, "batches", "4");
    assert_member(json_object_get(stats, "batch_requests"), "sum", "4.0");
    json_decref(stats);
}

static void test_metrics_say_the_same(void **state)
{
    static const char *const lines[] = {
        "\nmoed_requests_total{kind=\"forward\",code=\"200\"} 3\n",
        "\nmoed_requests_total{kind=\"forward\",code=\"422\"} 1\n",
        "\nmoed_requests_total{kind=\"forward\",code=\"503\"} 0\n",
        "\nmoed_requests_total{kind=\"route\",code=\"200\"} 1\n",
        "\nmoed_requests_total{kind=\"other\",code=\"404\"} 1\n",
        "\nmoed_tokens_total{layer=\"0\"} 3\n",
        "\nmoed_expert_tokens_total{layer=\"0\",expert=\"1\"} 0\n",
        "\nmoed_expert_tokens_total{layer=\"0\",expert=\"7\"} 3\n",
        "\nmoed_batch_tokens_bucket{le=\"1\"} 3\n",
        "\nmoed_batch_tokens_bucket{le=\"2\"} 4\n",
        "\nmoed_batch_requests_bucket{le=\"1\"} 4\n",
        "\nmoed_request_duration_seconds_bucket{le=\"+Inf\"} 3\n",
        "\nmoed_ready 1\n",
    };
    struct answer metrics = daemon_get(*state, "/metrics");

    for (size_t i = 0; i < COUNT_OF(lines); i++)
        assert_holds(metrics.body, lines[i]);
    answer_free(metrics);
}

static void test_metrics_can_leave_out_experts(void **state)
{
    struct answer metrics = daemon_get(*state, "/metrics?experts=false");

    assert_null(strstr(metrics.body, "moed_expert_tokens_total"));
    assert_answer(metrics, 200, "moed_tokens_total");
    assert_error(daemon_get(*state, "/metrics?experts=few"), 400, "true or false");
}

static void test_only_the_dashboard_is_open(void **state)
{
    struct daemon *daemon = daemon_start(LIST("MOED_API_KEY=secret"));

    (void)state;
    assert_answer(daemon_get(daemon, "/"), 200, "<!doctype html>");
    assert_answer(daemon_get(daemon, "/dashboard/main.js"), 200, "v1/stats");
    assert_error(daemon_get(daemon, "/dashboard/missing.js"), 404, "missing.js");
    assert_error(daemon_get(daemon, "/v1/stats"), 401, "key");
    assert_error(daemon_get(daemon, "/v1/layers/0"), 401, "key");
    assert_error(daemon_get(daemon, "/metrics"), 401, "key");
    assert_error(daemon_post(daemon, FORWARD, "{}"), 401, "key");
    assert_answer(
        daemon_call(daemon, "GET", "/metrics", LIST("Authorization: Bearer secret"), NULL, 0), 200,
        "moed_requests_total{kind=\"forward\",code=\"401\"} 1\n");
    daemon_stop(daemon);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_stats_count_answered_forwards),
        cmocka_unit_test(test_metrics_say_the_same),
        cmocka_unit_test(test_metrics_can_leave_out_experts),
        cmocka_unit_test(test_only_the_dashboard_is_open),
    };
    return cmocka_run_group_tests(tests, send_a_mixture, stop);
}
