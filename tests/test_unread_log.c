/* The real daemon, with its stdout and stderr on something that nobody reads. */
#include <fcntl.h>
#include <pty.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "tests/support/scratch.h"
#include "tests/support/test.h"
#include "tests/support/wire.h"

#define FORWARD   "/v1/layers/0/forward"
#define ONE_TOKEN "{\"tokens\": [1, 2, 3, 4, 5, 6, 7, 8]}"
#define DROPPED   "was not being read: "

enum { READ_END, WRITE_END };
enum { ERRORS = 2000 }; /* a megabyte of lines, which is more than the kernel and the daemon hold */
enum { PATIENCE_SECONDS = 60 };

static struct daemon *start_into(int output)
{
    const char *path = scratch_path("moed.sock");
    struct daemon *moed = daemon_spawn_into(output, LIST("serve", "--unix", path));
    double deadline = clock_now() + PATIENCE_SECONDS;

    snprintf(moed->unix_path, sizeof moed->unix_path, "%s", path);
    snprintf(moed->url, sizeof moed->url, "http://localhost");
    for (long code = 0; code != 200; usleep(1000)) {
        int fd = wire_connect(moed);
        assert_true(clock_now() < deadline);
        if (fd >= 0 && wire_send_text(fd, "GET /readyz HTTP/1.0\r\n\r\n")) {
            struct answer answer = wire_finish(fd);
            code = answer.code;
            answer_free(answer);
        }
    }
    return moed;
}

static void cause_errors(struct daemon *moed)
{
    char path[256] = "/";

    memset(path + 1, 'x', 200);
    for (int i = 0; i < ERRORS; i++)
        assert_error(daemon_get(moed, path), 404, "there is nothing");
}

static void assert_serves_and_stops(const int ends[2])
{
    struct daemon *moed = start_into(ends[WRITE_END]);

    cause_errors(moed);
    assert_answer(daemon_get(moed, "/healthz"), 200, "ok");
    assert_answer(daemon_post(moed, FORWARD, ONE_TOKEN), 200, "outputs");
    daemon_stop(moed);
    close(ends[READ_END]);
    close(ends[WRITE_END]);
}

static void on_a_terminal(void **state)
{
    int ends[2];

    (void)state;
    assert_int_equal(openpty(&ends[READ_END], &ends[WRITE_END], NULL, NULL, NULL), 0);
    assert_serves_and_stops(ends);
}

static void on_a_socket(void **state)
{
    int ends[2];

    (void)state;
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends), 0);
    assert_serves_and_stops(ends);
}

/* Neither the demo's suggestion on stdout nor the message of a failed start may wait for it. */
static void on_a_pipe_that_is_full_from_the_start(void **state)
{
    static const char page[4096];
    int ends[2];

    (void)state;
    assert_int_equal(pipe2(ends, O_CLOEXEC | O_NONBLOCK), 0);
    while (write(ends[WRITE_END], page, sizeof page) > 0)
        continue;
    assert_int_equal(fcntl(ends[WRITE_END], F_SETFL, 0), 0);

    struct daemon *failing = daemon_spawn_into(ends[WRITE_END], LIST("serve", "absent"));
    assert_serves_and_stops(ends);
    assert_int_equal(daemon_wait(failing), 1);
    daemon_stop(failing);
}

/* The pipe is non-blocking, as a parent process may leave it, and still no line is cut short. */
static void every_line_is_written_whole_or_counted(void **state)
{
    size_t caused = ERRORS, written = 0, dropped = 0;
    char line[1024];
    int ends[2];

    (void)state;
    assert_int_equal(pipe2(ends, O_CLOEXEC), 0);
    assert_int_equal(fcntl(ends[WRITE_END], F_SETFL, O_NONBLOCK), 0);
    struct daemon *moed = start_into(ends[WRITE_END]);
    FILE *log = fdopen(ends[READ_END], "r");
    cause_errors(moed);
    close(ends[WRITE_END]);

    /* The count comes with the first line for which there is room again. */
    while (fgets(line, sizeof line, log)) {
        const char *count = strstr(line, DROPPED);
        if (strstr(line, "there is nothing")) {
            assert_holds(line, " status=404 ms=");
            written++;
        }
        if (count && !dropped)
            kill(moed->pid, SIGTERM);
        dropped += count ? strtoull(count + strlen(DROPPED), NULL, 10) : 0;
        if (!dropped && caused < 2 * (size_t)ERRORS) {
            assert_error(daemon_get(moed, "/absent"), 404, "there is nothing");
            if (++caused == 2 * (size_t)ERRORS)
                kill(moed->pid, SIGTERM);
        }
    }
    assert_true(dropped > 0);
    assert_int_equal(written + dropped, caused);
    assert_int_equal(daemon_wait(moed), 0);
    daemon_stop(moed);
    fclose(log);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(on_a_terminal),
        cmocka_unit_test(on_a_socket),
        cmocka_unit_test(on_a_pipe_that_is_full_from_the_start),
        cmocka_unit_test(every_line_is_written_whole_or_counted),
    };

    return cmocka_run_group_tests(tests, scratch_create, scratch_remove);
}
