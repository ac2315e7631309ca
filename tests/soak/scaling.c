/* `make scaling`: how a request's time and memory grow, and what one request costs another.
 * It judges times, so it needs a machine that is otherwise idle. */
#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/clock.h"
#include "tests/support/test.h"
#include "tests/support/wire.h"

#define FORWARD "/v1/layers/0/forward"
#define MODEL   "preset:qwen3-30b-a3b"

enum { WIDTH = 2048, SLICE = 1024 };
enum { SAFETENSORS, JSON, NPY, FORMATS };

static const char *const format_names[FORMATS] = {"safetensors", "JSON", "npy"};

static struct body make_body(size_t format, size_t tokens, uint64_t seed, float scale)
{
    static struct body (*const makers[FORMATS])(const float *, size_t, size_t) = {
        tokens_as_safetensors, tokens_as_json, tokens_as_npy};
    float *x = random_floats(seed, tokens * WIDTH);

    for (size_t i = 0; i < tokens * WIDTH; i++)
        x[i] *= scale;
    struct body body = makers[format](x, tokens, WIDTH);
    free(x);
    return body;
}

/* In milliseconds, from the first byte sent to the last received. */
static double time_request(int fd, struct body body)
{
    double start = clock_now();

    assert_true(wire_send_post(fd, FORWARD, body));
    struct answer answer = wire_read(fd);
    double end = clock_now();
    assert_answer(answer, 200, "");
    return (end - start) * 1e3;
}

static double best_time(struct daemon *moed, struct body body)
{
    int fd = wire_connect(moed);
    double best = INFINITY;

    for (int run = 0; run < 4; run++)
        best = fmin(best, time_request(fd, body));
    free(body.bytes);
    return best;
}

static void time_and_memory_are_linear(void **state)
{
    (void)state;
    for (size_t format = 0; format < FORMATS; format++) {
        struct daemon *moed = daemon_start(LIST(MODEL));
        size_t idle = daemon_status(moed, "VmRSS"), memory[2];
        double time[2];

        for (size_t i = 0; i < 2; i++) {
            time[i] = best_time(moed, make_body(format, i ? 10 * SLICE : SLICE, i, 1));
            memory[i] = (daemon_status(moed, "VmHWM") - idle) >> 10;
        }
        daemon_stop(moed);
        printf("%-11s a slice: %.0f ms, %zu MiB;  ten: %.0f ms, %zu MiB\n", format_names[format],
               time[0], memory[0], time[1], memory[1]);
        assert_true(time[1] <= 12 * time[0] && memory[1] <= 12 * memory[0]);
    }
}

struct largest {
    int fd;
    struct body body;
    struct answer answer;
    atomic_bool answered;
};

static void *send_largest(void *context)
{
    struct largest *largest = context;

    wire_send_post(largest->fd, FORWARD, largest->body);
    largest->answer = wire_read(largest->fd);
    largest->answered = true;
    return NULL;
}

static void a_token_waits_about_one_slice(void **state)
{
    struct daemon *moed = daemon_start(LIST(MODEL));
    struct body token = make_body(SAFETENSORS, 1, 0, 1);
    json_t *model = answer_json(daemon_get(moed, "/v1/model"));
    size_t most = (size_t)json_integer_value(json_object_get(model, "max_request_tokens"));
    struct largest largest = {.body = make_body(SAFETENSORS, most, 1, 1)};
    double slice = best_time(moed, make_body(SAFETENSORS, SLICE, 2, 1)), longest = 0;
    int fd = wire_connect(moed);
    pthread_t sender;

    (void)state;
    largest.fd = wire_connect(moed);
    assert_int_equal(pthread_create(&sender, NULL, send_largest, &largest), 0);
    while (!largest.answered)
        longest = fmax(longest, time_request(fd, token));
    pthread_join(sender, NULL);
    assert_answer(largest.answer, 200, "");
    daemon_stop(moed);
    free(largest.body.bytes);
    free(token.bytes);
    json_decref(model);
    printf("a slice takes %.0f ms; beside %zu tokens, one took %.0f ms at most\n", slice, most,
           longest);
    assert_true(longest <= 1.75 * slice);
}

/* The mean over a second of requests, in which the watchdog checks its deadlines twice. */
static double mean_time(int fd, struct body body)
{
    double total = 0;
    int runs = 0;

    while (total < 1000) {
        total += time_request(fd, body);
        runs++;
    }
    return total / runs;
}

static void idle_connections_cost_nothing(void **state)
{
    static int idle[4000];
    struct daemon *moed = daemon_start(LIST(MODEL, "--max-connections", "4096"));
    struct body token = make_body(SAFETENSORS, 1, 0, 1);
    int fd = wire_connect(moed);
    struct rlimit files;

    (void)state;
    getrlimit(RLIMIT_NOFILE, &files);
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max}), 0);
    double alone = mean_time(fd, token);
    for (size_t i = 0; i < COUNT_OF(idle); i++) {
        idle[i] = wire_connect(moed);
        assert_true(wire_send_text(idle[i], "GET /healthz HTTP/1.1\r\nHost: moed\r\n\r\n"));
        assert_answer(wire_read(idle[i]), 200, "ok");
    }
    double beside = mean_time(fd, token);
    for (size_t i = 0; i < COUNT_OF(idle); i++)
        close(idle[i]);
    daemon_stop(moed);
    free(token.bytes);
    printf("a token takes %.2f ms; beside %zu idle connections, %.2f ms\n", alone, COUNT_OF(idle),
           beside);
    assert_true(beside <= 1.2 * alone);
}

/* At the second scale it is the products that are subnormal. */
static void subnormals_are_no_slower(void **state)
{
    struct daemon *moed = daemon_start(LIST(MODEL));
    double usual = best_time(moed, make_body(SAFETENSORS, SLICE, 0, 1));
    double inputs = best_time(moed, make_body(SAFETENSORS, SLICE, 0, 1e-39F));
    double products = best_time(moed, make_body(SAFETENSORS, SLICE, 0, 1e-19F));

    (void)state;
    daemon_stop(moed);
    printf("a slice takes %.0f ms; near 1e-39, %.0f ms; near 1e-19, %.0f ms\n", usual, inputs,
           products);
    assert_true(fmax(inputs, products) <= 1.5 * usual);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(time_and_memory_are_linear),
        cmocka_unit_test(a_token_waits_about_one_slice),
        cmocka_unit_test(idle_connections_cost_nothing),
        cmocka_unit_test(subnormals_are_no_slower),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
