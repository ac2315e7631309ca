/* Draining on a signal. SIGTERMS=100 in the environment runs that many rounds under load. */
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/random.h"
#include "tests/support/scratch.h"
#include "tests/support/test.h"
#include "tests/support/wire.h"

#define FORWARD "/v1/layers/0/forward"

static void assert_exits_cleanly(struct daemon *moed)
{
    assert_int_equal(daemon_wait(moed), 0);
    assert_holds(daemon_log(moed), "stopped");
    daemon_stop(moed);
}

static void queued_work_is_finished(void **state)
{
    struct daemon *moed = daemon_start(LIST(SLOW_MODEL, "--drain-seconds", "600"));
    int longest = wire_post_slow(moed, FORWARD, SLOW_MOST_TOKENS);
    int queued = wire_post_slow(moed, FORWARD, 1000);

    (void)state;
    while (daemon_figure(moed, "queue", "active_requests") < 2 && !wire_readable(queued, 1))
        continue;
    daemon_await_figure(moed, "queue", "tokens", SLOW_MOST_TOKENS / 2, SIZE_MAX);
    kill(moed->pid, SIGINT);
    daemon_await_log(moed, "SIGINT: draining");
    assert_error(daemon_get(moed, "/readyz"), 503, "shutting down");
    assert_answer(daemon_get(moed, "/healthz"), 200, "ok");
    assert_error(wire_finish(wire_post_slow(moed, FORWARD, 1)), 503, "shutting down");
    assert_answer(wire_finish(queued), 200, "");

    kill(moed->pid, SIGINT); /* a second signal ends the wait */
    assert_error(wire_finish(longest), 503, "shut down before");
    assert_exits_cleanly(moed);
}

static void what_is_left_at_the_deadline_gets_503(void **state)
{
    struct daemon *moed = daemon_start(LIST(SLOW_MODEL, "--drain-seconds", "0"));
    int longest = wire_post_slow(moed, FORWARD, SLOW_MOST_TOKENS), stalled = wire_connect(moed);

    (void)state;
    assert_true(wire_send_head(stalled, FORWARD, "", 1000));
    daemon_await_figure(moed, "batch_tokens", "count", 1, SIZE_MAX);
    kill(moed->pid, SIGTERM);
    assert_error(wire_finish(longest), 503, "shut down before");
    assert_exits_cleanly(moed);
    close(stalled);
}

static void the_port_opens_before_the_weights_load(void **state)
{
    struct daemon *moed =
        daemon_launch(LIST("preset:qwen3-30b-a3b", "--weights", "q4", "--threads", "1"));

    (void)state;
    assert_error(daemon_get(moed, "/readyz"), 503, "still loading");
    assert_error(daemon_post(moed, FORWARD, "{}"), 503, "still loading");
    assert_answer(daemon_get(moed, "/healthz"), 200, "ok");
    kill(moed->pid, SIGTERM);
    assert_int_equal(daemon_wait(moed), 0);
    assert_null(strstr(daemon_log(moed), "ready after"));
    assert_null(strstr(daemon_log(moed), "status=503"));
    daemon_stop(moed);
}

static size_t count_in(const char *text, const char *part)
{
    size_t count = 0;

    for (; (text = strstr(text, part)); text++)
        count++;
    return count;
}

/* The signal comes between two requests that are picked at random. The daemon has taken up at
 * least those that it had been sent when it last reported on them, and must answer those; one
 * that it never began to read may find the port closed. */
static void signal_under_load(struct random *random, const struct body *bodies,
                              const struct answer *expected)
{
    enum { CLIENTS = 24 };
    const char *drain = random_uniform(random) < 0.5 ? "0" : "600";
    struct daemon *moed =
        daemon_start(LIST(SLOW_MODEL, "--drain-seconds", drain, "--log-requests"));
    size_t before = (size_t)(random_uniform(random) * CLIENTS), answered = 0;
    int fds[CLIENTS];

    for (size_t i = 0; i < CLIENTS; i++) {
        if (i == before) {
            while (daemon_figure(moed, "queue", "active_requests") +
                       count_in(daemon_log(moed), FORWARD) <
                   before)
                continue;
            usleep((useconds_t)(random_uniform(random) * 50000));
            kill(moed->pid, SIGTERM);
        }
        fds[i] = wire_connect(moed);
        wire_send_post(fds[i], FORWARD, bodies[i % 3]);
    }
    for (size_t i = 0; i < CLIENTS; i++) {
        struct answer answer = wire_finish(fds[i]);
        answered += answer.code != 0;
        if (answer.code == 200)
            assert_same(answer, expected[i % 3]);
        else if (answer.code || i < before)
            assert_error(answer, 503, "shut");
        else
            answer_free(answer);
    }
    assert_int_equal(daemon_wait(moed), 0);
    assert_true(answered >= count_in(daemon_log(moed), "status=200 tokens="));
    daemon_stop(moed);
}

static void a_signal_at_any_moment_loses_no_request(void **state)
{
    const char *given = getenv("SIGTERMS");
    struct daemon *idle = daemon_start(LIST(SLOW_MODEL));
    float *x = random_floats(3, (size_t)200 * SLOW_WIDTH);
    struct body bodies[] = {tokens_as_npy(x, 1, SLOW_WIDTH),
                            tokens_as_safetensors(x, 20, SLOW_WIDTH),
                            tokens_as_json(x, 200, SLOW_WIDTH)};
    struct answer expected[COUNT_OF(bodies)];
    struct random random = {11, 0};

    (void)state;
    for (size_t i = 0; i < COUNT_OF(bodies); i++)
        expected[i] = wire_finish(wire_post(idle, FORWARD, bodies[i]));
    daemon_stop(idle);
    for (long round = given ? strtol(given, NULL, 10) : 4; round > 0; round--)
        signal_under_load(&random, bodies, expected);
    for (size_t i = 0; i < COUNT_OF(bodies); i++) {
        answer_free(expected[i]);
        free(bodies[i].bytes);
    }
    free(x);
}

/* The daemon inherits that action for SIGHUP, as it does from a shell or from nohup. */
static struct daemon *start_with_sighup(sighandler_t action)
{
    sighandler_t own = signal(SIGHUP, action);
    struct daemon *moed = daemon_start(LIST(SLOW_MODEL, "--drain-seconds", "600"));

    signal(SIGHUP, own);
    return moed;
}

static void sighup_drains_however_often_it_comes(void **state)
{
    struct daemon *moed = start_with_sighup(SIG_DFL);
    int queued = wire_post_slow(moed, FORWARD, 1000);

    (void)state;
    daemon_await_figure(moed, "batch_tokens", "count", 1, SIZE_MAX);
    kill(moed->pid, SIGHUP);
    daemon_await_log(moed, "SIGHUP: draining");
    kill(moed->pid, SIGHUP);
    assert_answer(wire_finish(queued), 200, "");
    assert_exits_cleanly(moed);
}

static void sighup_stays_ignored_under_nohup(void **state)
{
    struct daemon *moed = start_with_sighup(SIG_IGN);

    (void)state;
    kill(moed->pid, SIGHUP);
    assert_answer(wire_finish(wire_post_slow(moed, FORWARD, 20)), 200, "");
    kill(moed->pid, SIGTERM);
    daemon_await_log(moed, "SIGTERM: draining");
    assert_exits_cleanly(moed);
}

/* An unfinished upload keeps the old daemon alive after it has stopped accepting, and SIGSTOP holds
 * it there while its successor starts. */
static void a_restart_on_a_unix_socket_keeps_the_new_socket(void **state)
{
    char *path = strdup(scratch_path("restart.sock"));
    struct daemon *old = daemon_start(LIST("--unix", path));
    int uploading = wire_connect(old);

    (void)state;
    assert_true(wire_send_head(uploading, FORWARD, "Expect: 100-continue\r\n", 1000));
    assert_answer(wire_read(uploading), 100, "");
    kill(old->pid, SIGTERM);
    for (int probe; (probe = wire_connect(old)) >= 0; usleep(5000))
        close(probe);
    kill(old->pid, SIGSTOP);

    struct daemon *successor = daemon_start(LIST("--unix", path));
    kill(old->pid, SIGCONT);
    close(uploading);
    assert_exits_cleanly(old);
    assert_answer(daemon_get(successor, "/readyz"), 200, "ok");
    daemon_stop(successor);
    free(path);
}

static void a_daemon_removes_no_socket_but_its_own(void **state)
{
    char *path = strdup(scratch_path("replaced.sock"));
    struct daemon *old = daemon_start(LIST("--unix", path));

    (void)state;
    assert_int_equal(unlink(path), 0);
    struct daemon *successor = daemon_start(LIST("--unix", path));
    daemon_stop(old);
    assert_answer(daemon_get(successor, "/readyz"), 200, "ok");
    daemon_stop(successor);
    assert_int_equal(access(path, F_OK), -1);
    free(path);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(queued_work_is_finished),
        cmocka_unit_test(what_is_left_at_the_deadline_gets_503),
        cmocka_unit_test(the_port_opens_before_the_weights_load),
        cmocka_unit_test(a_signal_at_any_moment_loses_no_request),
        cmocka_unit_test(sighup_drains_however_often_it_comes),
        cmocka_unit_test(sighup_stays_ignored_under_nohup),
        cmocka_unit_test(a_restart_on_a_unix_socket_keeps_the_new_socket),
        cmocka_unit_test(a_daemon_removes_no_socket_but_its_own),
    };

    return cmocka_run_group_tests(tests, scratch_create, scratch_remove);
}
