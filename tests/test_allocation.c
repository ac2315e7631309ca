/* Fails each allocation that a request causes, one at a time, in jansson and libmicrohttpd too.
 *
 * This program is also the daemon: run as `serve`, it has the allocators below, and shares a
 * countdown with the test.
 */
#include <errno.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "server/commands/commands.h"
#include "tests/support/test.h"
#include "tests/support/wire.h"

/* These run before a sanitizer is ready. */
#define UNSANITIZED __attribute__((no_sanitize("address", "undefined")))

enum { COUNTDOWN_FD = 100, WIDTH = 8, MANY = 5000 };

static atomic_int *countdown; /* the allocation that takes it to 0 fails */
static bool is_daemon;

void *__libc_malloc(size_t size);
void *__libc_calloc(size_t count, size_t size);
__attribute__((weak)) void *__interceptor_malloc(size_t size);
__attribute__((weak)) void *__interceptor_calloc(size_t count, size_t size);

UNSANITIZED static bool fails(void)
{
    if (!is_daemon || *countdown <= 0 || --*countdown != 0)
        return false;
    errno = ENOMEM;
    return true;
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name,performance-no-int-to-ptr)
UNSANITIZED void *malloc(size_t size)
{
    return fails() ? NULL : (__interceptor_malloc ? __interceptor_malloc : __libc_malloc)(size);
}

/* The array for poll is spared. It belongs to no request, and libmicrohttpd answers its failure by
 * waiting for the next event on any connection, which here never comes. */
UNSANITIZED void *calloc(size_t count, size_t size)
{
    if (size != sizeof(struct pollfd) && fails())
        return NULL;
    return (__interceptor_calloc ? __interceptor_calloc : __libc_calloc)(count, size);
}

UNSANITIZED void *mmap(void *at, size_t size, int protection, int flags, int fd, off_t offset)
{
    return fails() ? MAP_FAILED
                   : (void *)syscall(SYS_mmap, at, size, protection, flags, fd, offset);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name,performance-no-int-to-ptr)

/* Every attempt gets the usual reply or a 503. The budget is too small to keep large buffers. */
static void fail_each_allocation(const char *path, struct body body, long usual_code)
{
    struct daemon *moed = daemon_start(
        LIST("--threads", "1", "--log-requests", "--max-body-mb", "1", "--max-buffer-mb", "4"));
    const char *method = body.bytes ? "POST" : "GET", *const *headers = LIST(body.content_type);
    struct answer usual = daemon_call(moed, method, path, headers, body.bytes, body.size);
    size_t refused = 0;

    assert_int_equal(usual.code, usual_code);
    for (int nth = 1, left = 0; left <= 0; nth++) {
        answer_free(daemon_get(moed, "/healthz")); /* nothing can be said without a connection */
        *countdown = nth;
        struct answer answer = daemon_call(moed, method, path, headers, body.bytes, body.size);
        left = atomic_exchange(countdown, 0);
        refused += answer.code == 503;
        if (answer.code == 503)
            assert_error(answer, 503, "out of memory");
        else if (usual_code == 200)
            assert_same(answer, usual);
        else
            assert_answer(answer, usual_code, usual.body);
    }
    assert_true(refused >= 3);
    daemon_await_figure(moed, "memory", "buffer_bytes", 0, 0);
    answer_free(usual);
    free(body.bytes);
    daemon_stop(moed);
}

static void in_each_body_format(void **state)
{
    float *x = random_floats(1, (size_t)MANY * WIDTH);

    (void)state;
    fail_each_allocation("/v1/layers/0/forward", tokens_as_json(x, 2, WIDTH), 200);
    fail_each_allocation("/v1/layers/0/forward", tokens_as_json(x, MANY, WIDTH), 200);
    fail_each_allocation("/v1/layers/0/forward", tokens_as_safetensors(x, 2, WIDTH), 200);
    fail_each_allocation("/v1/layers/0/route?top_k=3", tokens_as_npy(x, 2, WIDTH), 200);
    fail_each_allocation("/v1/layers/0/forward", tokens_as_json(x, 2, WIDTH - 1), 400);
    free(x);
}

static void in_a_description(void **state)
{
    (void)state;
    fail_each_allocation("/v1/layers/0", (struct body){0}, 200);
}

static int be_daemon(char **arguments)
{
    struct options options;
    struct error err;

    is_daemon = true;
    return options_parse(COMMAND_SERVE, arguments, environ, &options, &err) != OK ||
           serve(&options, &err) != OK;
}

int main(int count, char **arguments)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(in_each_body_format),
        cmocka_unit_test(in_a_description),
    };

    if (count == 1 && (dup2(memfd_create("countdown", 0), COUNTDOWN_FD) < 0 ||
                       ftruncate(COUNTDOWN_FD, sizeof *countdown) != 0))
        return EXIT_FAILURE;
    countdown = mmap(NULL, sizeof *countdown, PROT_READ | PROT_WRITE, MAP_SHARED, COUNTDOWN_FD, 0);
    if (count > 1)
        return be_daemon(arguments + 2);
    setenv("MOED", arguments[0], true);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
