/* Limits, deadlines and fairness, against the real daemon. */
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/support/test.h"
#include "tests/support/wire.h"

#define FORWARD   "/v1/layers/0/forward"
#define ONE_TOKEN "{\"tokens\": [1, 2, 3, 4, 5, 6, 7, 8]}"
#define HEALTH    "GET /healthz HTTP/1.1\r\nHost: moed\r\n\r\n"

enum { MIB = 1 << 20, WIDTH = 8, PATIENCE_MS = 60000 };

/* One token, and then white space. */
static struct body padded_body(size_t size)
{
    struct body body = {"Content-Type: application/json", malloc(size), size};

    memcpy(memset(body.bytes, ' ', size), ONE_TOKEN, strlen(ONE_TOKEN));
    return body;
}

static void every_client_can_read_its_413(void **state)
{
    struct daemon *moed = daemon_start(LIST("--max-body-mb", "1"));
    const char *message = "larger than the limit of 1048576 bytes";
    struct body huge = padded_body(32 * (size_t)MIB);

    (void)state;
    assert_answer(post_body(moed, FORWARD, padded_body(MIB), NULL), 200, "outputs");
    assert_answer(post_body(moed, FORWARD, padded_body(MIB), "Transfer-Encoding: chunked"), 200,
                  "");
    assert_error(post_body(moed, FORWARD, padded_body(MIB + 1), "Expect: 100-continue"), 413,
                 message);
    assert_error(post_body(moed, FORWARD, padded_body(MIB + 1), "Transfer-Encoding: chunked"), 413,
                 message);
    assert_error(wire_finish(wire_post(moed, FORWARD, huge)), 413,
                 message); /* sends it all first */

    int fd = wire_connect(moed);
    assert_true(wire_send_head(fd, FORWARD, "", (size_t)1 << 50)); /* sends none of it */
    assert_error(wire_finish(fd), 413, message);
    free(huge.bytes);
    daemon_stop(moed);
}

static void too_much_work_gets_413(void **state)
{
    struct daemon *moed = daemon_start(LIST("--max-queue-tokens", "100"));
    struct body (*const formats[])(const float *, size_t, size_t) = {tokens_as_json, tokens_as_npy,
                                                                     tokens_as_safetensors};
    float *x = random_floats(1, (size_t)300 * WIDTH);
    struct piece hollow = {"tokens", "F32", "[1000000000000,0,8]", x, 0};

    (void)state;
    assert_answer(daemon_get(moed, "/v1/model"), 200, "\"max_request_tokens\":100,");
    for (size_t i = 0; i < COUNT_OF(formats); i++) {
        assert_answer(post_body(moed, FORWARD, formats[i](x, 100, WIDTH), NULL), 200, "");
        assert_error(post_body(moed, FORWARD, formats[i](x, 101, WIDTH), NULL), 413,
                     "101 tokens, but the limit is 100");
        assert_error(post_body(moed, FORWARD, formats[i](x, 300, WIDTH), NULL), 413, "tokens");
    }
    assert_answer(post_body(moed, FORWARD "?top_k=8", tokens_as_npy(x, 25, WIDTH), NULL), 200, "");
    assert_error(post_body(moed, FORWARD "?top_k=8", tokens_as_npy(x, 26, WIDTH), NULL), 413,
                 "26 tokens with 8 experts each count as 104");
    assert_error(post_body(moed, FORWARD, safetensors_body(&hollow, 1), "Accept: application/json"),
                 413, "limit is 100");
    free(x);
    daemon_stop(moed);
}

/* Otherwise a 503 would not mean that trying again can work. */
static void the_stated_limits_fit_the_budget(void **state)
{
    struct daemon *moed = daemon_start(LIST("--max-buffer-mb", "4"));
    json_t *model = answer_json(daemon_get(moed, "/v1/model"));
    size_t most = (size_t)json_integer_value(json_object_get(model, "max_request_tokens"));
    float *x = random_floats(1, most * WIDTH);
    struct body body = tokens_as_json(x, most, WIDTH);

    (void)state;
    assert_in_range(most, 1000, 20000);
    assert_in_range(body.size, 0, MIB);
    body.bytes = realloc(body.bytes, MIB);
    memset(body.bytes + body.size, ' ', MIB - body.size);
    body.size = MIB;
    assert_answer(post_body(moed, FORWARD, body, "Transfer-Encoding: chunked"), 200, "outputs");
    json_decref(model);
    free(x);
    daemon_stop(moed);
}

static void uploads_stay_inside_the_budget(void **state)
{
    enum { CLIENTS = 200, BODY = 4 * MIB, BUDGET = 32 * MIB, OVERHEAD = 32 * MIB };
    struct daemon *moed = daemon_start(LIST("--max-body-mb", "4", "--max-buffer-mb", "32"));
    size_t idle = daemon_status(moed, "VmHWM"), served = 0;
    struct body body = padded_body(BODY);
    int fds[CLIENTS];

    (void)state;
    for (size_t i = 0; i < CLIENTS; i++) {
        fds[i] = wire_connect(moed);
        assert_true(wire_send_head(fds[i], FORWARD, "", BODY));
        assert_true(wire_send(fds[i], body.bytes, BODY - 1));
    }
    assert_in_range(daemon_figure(moed, "memory", "buffer_bytes"), BODY, BUDGET);
    assert_answer(daemon_post(moed, FORWARD, ONE_TOKEN), 200, "outputs");
    for (size_t i = 0; i < CLIENTS; i++) {
        assert_true(wire_send_text(fds[i], " "));
        struct answer answer = wire_finish(fds[i]);
        served += answer.code == 200;
        answer.code == 200 ? answer_free(answer) : assert_error(answer, 503, "memory for buffers");
    }
    assert_in_range(served, 1, BUDGET / BODY);
    assert_in_range((daemon_status(moed, "VmHWM") - idle) * 1024, BODY, BUDGET + OVERHEAD);
    daemon_await_figure(moed, "memory", "buffer_bytes", 0, 0);
    free(body.bytes);
    daemon_stop(moed);
}

/* The last byte of every request goes out at the end, so that all are ready together. */
static void many_connections_are_all_answered(void **state)
{
    static const size_t counts[] = {128, 256, 1000, 4000};
    static int fds[4000];
    struct daemon *moed = daemon_start(LIST("--threads", "1", "--max-connections", "4096"));
    struct answer expected = daemon_post(moed, FORWARD, ONE_TOKEN);
    struct rlimit files;

    (void)state;
    getrlimit(RLIMIT_NOFILE, &files);
    files.rlim_cur = files.rlim_max;
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &files), 0);
    for (const size_t *count = counts; count < counts + COUNT_OF(counts); count++) {
        for (size_t i = 0; i < *count; i++) {
            fds[i] = wire_connect(moed);
            assert_true(wire_send_head(fds[i], FORWARD, "", strlen(ONE_TOKEN) + 1));
            assert_true(wire_send_text(fds[i], ONE_TOKEN));
        }
        for (size_t i = 0; i < *count; i++)
            assert_true(wire_send_text(fds[i], "\n"));
        for (size_t i = 0; i < *count; i++)
            assert_same(wire_read(fds[i]), expected);
        for (size_t i = 0; i < *count; i++)
            close(fds[i]);
    }
    answer_free(expected);
    daemon_stop(moed);
}

/* libmicrohttpd's own epoll loop goes back to sleep when exactly 128 of a thread's connections are
 * ready. However the two HTTP threads share these 256, in some round one of them has that many. */
static void connections_that_become_ready_together_are_all_served(void **state)
{
    struct daemon *moed = daemon_start(LIST("--threads", "1"));
    int fds[256], status;

    (void)state;
    for (size_t i = 0; i < COUNT_OF(fds); i++) {
        fds[i] = wire_connect(moed);
        assert_true(wire_send_text(fds[i], HEALTH));
        assert_answer(wire_read(fds[i]), 200, "ok");
    }
    for (size_t ready = 128; ready <= COUNT_OF(fds); ready++) {
        assert_int_equal(kill(moed->pid, SIGSTOP), 0);
        assert_int_equal(waitpid(moed->pid, &status, WUNTRACED), moed->pid);
        for (size_t i = 0; i < ready; i++)
            assert_true(wire_send_text(fds[i], HEALTH));
        assert_int_equal(kill(moed->pid, SIGCONT), 0);
        for (size_t i = 0; i < ready; i++) {
            assert_true(wire_readable(fds[i], 10000));
            assert_answer(wire_read(fds[i]), 200, "ok");
        }
    }
    for (size_t i = 0; i < COUNT_OF(fds); i++)
        close(fds[i]);
    daemon_stop(moed);
}

/* MSG_MORE holds the last bytes back, so that they arrive in one packet with the stream's end. */
static void an_abandoned_upload_ends_before_its_deadline(void **state)
{
    struct daemon *moed =
        daemon_start(LIST("--header-seconds", "600", "--transfer-seconds", "600"));
    int fd = wire_connect(moed);

    (void)state;
    assert_true(wire_send_head(fd, FORWARD, "", 1000));
    assert_int_equal(send(fd, "{", 1, MSG_MORE), 1);
    close(fd);
    daemon_await_log(moed, "the connection broke before there was a reply");
    daemon_await_figure(moed, "memory", "buffer_bytes", 0, 0);
    daemon_stop(moed);
}

static void connections_past_the_limit_wait_their_turn(void **state)
{
    struct daemon *moed = daemon_start(LIST("--max-connections", "16"));
    struct body body = padded_body(100);
    int fds[50];

    (void)state;
    for (size_t i = 0; i < COUNT_OF(fds); i++)
        fds[i] = wire_post(moed, FORWARD, body);
    assert_false(wire_readable(fds[16], 100));
    for (size_t i = 0; i < COUNT_OF(fds); i++)
        assert_answer(wire_finish(fds[i]), 200, "outputs");
    free(body.bytes);
    daemon_stop(moed);
}

static void a_long_request_lets_others_by_and_ends_with_its_client(void **state)
{
    struct daemon *moed = daemon_start(LIST(SLOW_MODEL));
    int longest = wire_post_slow(moed, FORWARD, SLOW_MOST_TOKENS);

    (void)state;
    daemon_await_figure(moed, "batch_tokens", "count", 1, SIZE_MAX);
    assert_answer(wire_finish(wire_post_slow(moed, FORWARD, 1)), 200, "");
    assert_answer(wire_finish(wire_post_slow(moed, "/v1/layers/1/forward", 1)), 200, "");
    assert_answer(daemon_get(moed, "/healthz"), 200, "ok");
    assert_error(wire_finish(wire_post_slow(moed, FORWARD, SLOW_MOST_TOKENS / 2)), 503,
                 "the queue is full");
    assert_false(wire_readable(longest, 0));

    close(longest);
    daemon_await_figure(moed, "queue", "active_requests", 0, 0);
    assert_int_equal(daemon_figure(moed, "queue", "tokens"), 0);
    assert_in_range(daemon_figure(moed, "batch_tokens", "sum"), 1, SLOW_MOST_TOKENS - 1);
    daemon_stop(moed);
}

/* Keeps sending, so that only a deadline, and no inactivity timer, can end it. */
static void trickle_until_closed(int fd, const char *drop)
{
    for (int waited = 0; !wire_readable(fd, 100); waited += 100) {
        assert_true(waited < PATIENCE_MS);
        wire_send_text(fd, drop);
    }
    assert_answer(wire_finish(fd), 0, "");
}

static void slow_clients_are_cut_off(void **state)
{
    enum { TOKENS = 100000 }; /* whose reply is more than the kernel will buffer */
    struct daemon *moed =
        daemon_start(LIST("--header-seconds", "1", "--transfer-seconds", "2", "--idle-seconds", "1",
                          "--max-queue-tokens", "100000", "--threads", "1"));
    float *x = random_floats(1, (size_t)TOKENS * WIDTH);
    struct body large = tokens_as_npy(x, TOKENS, WIDTH), small = padded_body(100);
    int silent = wire_connect(moed), idle = wire_post(moed, FORWARD, small);
    int deaf = wire_connect(moed), uploading = wire_connect(moed), heading = wire_connect(moed);

    (void)state;
    assert_answer(wire_read(idle), 200, "");
    assert_true(wire_send_text(heading, "GET /healthz HTTP/1.1\r\n"));
    assert_true(wire_send_head(uploading, FORWARD, "", 100000));
    assert_true(wire_send_head(deaf, FORWARD, "Accept: application/json\r\n", large.size));
    assert_true(wire_send(deaf, large.bytes, large.size));

    trickle_until_closed(heading, "A: b\r\n");
    daemon_await_log(moed, "headers missed their deadline");
    trickle_until_closed(uploading, " ");
    daemon_await_log(moed, "the body missed its deadline");
    assert_answer(wire_finish(silent), 0, "");
    assert_answer(wire_finish(idle), 0, "");
    daemon_await_log(moed, "the reply missed its deadline");
    assert_answer(wire_finish(deaf), 0, "");
    daemon_await_figure(moed, "memory", "buffer_bytes", 0, 0);

    free(large.bytes);
    free(small.bytes);
    free(x);
    daemon_stop(moed);
}

static void waiting_in_the_queue_has_no_deadline(void **state)
{
    struct daemon *moed = daemon_start(LIST(SLOW_MODEL, "--header-seconds", "1", "--idle-seconds",
                                            "1", "--transfer-seconds", "1"));
    int longest = wire_post_slow(moed, FORWARD, SLOW_MOST_TOKENS);

    (void)state;
    if (wire_readable(longest, 1800))
        assert_answer(wire_read(longest), 200, "");
    close(longest);
    daemon_stop(moed);
}

UNUSED static void an_idle_daemon_uses_no_cpu(void **state)
{
    struct daemon *moed = daemon_start(LIST("--threads", "2"));
    struct body body = padded_body(100);
    long before = -1;

    (void)state;
    assert_answer(wire_finish(wire_post(moed, FORWARD, body)), 200, "");
    for (int tries = 0; before != daemon_cpu_nanoseconds(moed); tries++) {
        assert_true(tries < 20);
        before = daemon_cpu_nanoseconds(moed);
        usleep(600 * 1000);
    }
    free(body.bytes);
    daemon_stop(moed);
}

/* Returns once the daemon has read the headers. */
static int begin_upload(const struct daemon *moed, size_t size)
{
    int fd = wire_connect(moed);

    assert_true(wire_send_head(fd, FORWARD, "Expect: 100-continue\r\n", size));
    assert_answer(wire_read(fd), 100, "");
    return fd;
}

/* The first request leaves a spare buffer of the same size, which one of the uploads borrows. */
static void stalled_uploads_hold_only_what_has_arrived(void **state)
{
    enum { CLIENTS = 212, BODY = 4 * MIB, PART = MIB + 1 };
    struct daemon *moed = daemon_start(LIST("--max-buffer-mb", "64", "--header-seconds", "60"));
    struct body body = padded_body(BODY);
    int fds[CLIENTS];

    (void)state;
    assert_answer(wire_finish(wire_post(moed, FORWARD, body)), 200, "outputs");
    for (size_t i = 0; i < CLIENTS; i++) {
        fds[i] = begin_upload(moed, BODY);
        assert_true(wire_send(fds[i], body.bytes, 1));
    }
    daemon_await_figure(moed, "memory", "buffer_bytes", CLIENTS, 2 * (size_t)CLIENTS);
    assert_answer(post_body(moed, FORWARD, padded_body(16 * (size_t)MIB), NULL), 200, "outputs");

    for (size_t i = 0; i < 2; i++) {
        assert_true(wire_send(fds[i], body.bytes + 1, PART - 1));
        daemon_await_figure(moed, "memory", "buffer_bytes", PART, PART + PART / 4 + CLIENTS);
        assert_true(wire_send(fds[i], body.bytes + PART, BODY - PART));
        assert_answer(wire_read(fds[i]), 200, "outputs");
    }
    for (size_t i = 0; i < CLIENTS; i++)
        close(fds[i]);
    daemon_await_figure(moed, "memory", "buffer_bytes", 0, 0);
    free(body.bytes);
    daemon_stop(moed);
}

/* All are let in, and they then grow in step until the budget is full of unfinished bodies. */
static void uploads_that_outgrow_the_budget_together_do_not_all_fail(void **state)
{
    enum { CLIENTS = 24, BODY = 4 * MIB, PIECE = BODY / 32 };
    struct daemon *moed = daemon_start(LIST("--max-buffer-mb", "16", "--header-seconds", "60"));
    struct body body = padded_body(BODY);
    size_t served = 0;
    int fds[CLIENTS];

    (void)state;
    for (size_t i = 0; i < CLIENTS; i++)
        fds[i] = begin_upload(moed, BODY);
    for (size_t sent = 0; sent < BODY; sent += PIECE) {
        for (size_t i = 0; i < CLIENTS; i++)
            assert_true(wire_send(fds[i], body.bytes + sent, PIECE));
        assert_answer(daemon_post(moed, FORWARD, ONE_TOKEN), 200, "outputs");
    }
    for (size_t i = 0; i < CLIENTS; i++) {
        struct answer answer = wire_finish(fds[i]);
        served += answer.code == 200;
        answer.code == 200 ? answer_free(answer) : assert_error(answer, 503, "memory for buffers");
    }
    assert_in_range(served, 2, CLIENTS - 1);
    daemon_await_figure(moed, "memory", "buffer_bytes", 0, 0);
    free(body.bytes);
    daemon_stop(moed);
}

/* With batches this large, the long request is one batch, and only an interlude can get ahead. */
static void a_short_request_runs_in_the_middle_of_a_long_batch(void **state)
{
    struct daemon *moed = daemon_start(LIST(SLOW_MODEL, "--max-batch-tokens", "2048"));
    struct answer alone = wire_finish(wire_post_slow(moed, "/v1/layers/1/forward", 1));
    bool got_ahead = false;

    (void)state;
    for (int attempt = 0; attempt < 20 && !got_ahead; attempt++) {
        int fd = wire_post_slow(moed, FORWARD, 2048);
        size_t answered = 0;
        for (; !wire_readable(fd, 0); answered++)
            assert_same(wire_finish(wire_post_slow(moed, "/v1/layers/1/forward", 1)), alone);

        /* The long request has waited for the interludes, and for nothing else. */
        struct answer answer = wire_finish(fd);
        char *end;
        double waited = strtod(strstr(answer.head, "queue;dur=") + strlen("queue;dur="), &end);
        double computed = strtod(end + strlen(", compute;dur="), NULL);
        got_ahead = answered > 20 && waited > computed / 20;
        assert_answer(answer, 200, "");
    }
    assert_true(got_ahead);
    answer_free(alone);
    daemon_stop(moed);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_client_can_read_its_413),
        cmocka_unit_test(too_much_work_gets_413),
        cmocka_unit_test(a_short_request_runs_in_the_middle_of_a_long_batch),
        cmocka_unit_test(the_stated_limits_fit_the_budget),
        cmocka_unit_test(uploads_stay_inside_the_budget),
        cmocka_unit_test(many_connections_are_all_answered),
        cmocka_unit_test(connections_that_become_ready_together_are_all_served),
        cmocka_unit_test(an_abandoned_upload_ends_before_its_deadline),
        cmocka_unit_test(connections_past_the_limit_wait_their_turn),
        cmocka_unit_test(a_long_request_lets_others_by_and_ends_with_its_client),
        cmocka_unit_test(slow_clients_are_cut_off),
        cmocka_unit_test(waiting_in_the_queue_has_no_deadline),
#ifndef UNDER_THREAD_SANITIZER /* whose own thread wakes ten times a second */
        cmocka_unit_test(an_idle_daemon_uses_no_cpu),
#endif
        cmocka_unit_test(stalled_uploads_hold_only_what_has_arrived),
        cmocka_unit_test(uploads_that_outgrow_the_budget_together_do_not_all_fail),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
