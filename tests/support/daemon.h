/* daemon.h - starts the real daemon, $MOED, and talks to it with libcurl.
 *
 * No function here returns an error: whatever goes wrong fails the test. A wait gives up after 60
 * seconds. A daemon is killed when the test program ends.
 */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <sys/types.h>

/* A list of strings that ends with NULL. */
#define LIST(...) ((const char *const[]){__VA_ARGS__, NULL})

/* Arguments for a daemon that takes many seconds over a request of a few megabytes, so that a test
 * can act while it is busy. It has layers 0 and 1. */
#define SLOW_MODEL                                                                         \
    "tests/models/heavy.json", "--random-weights", "--layers", "0-1", "--isa", "portable", \
        "--threads", "1", "--max-batch-tokens", "16"
enum { SLOW_WIDTH = 64, SLOW_MOST_TOKENS = 32768 };

struct daemon {
    pid_t pid;
    char url[160]; /* such as "http://127.0.0.1:40123", with no slash at the end */
    unsigned port;
    char unix_path[128]; /* the daemon's Unix socket, or "" if it listens on a port */
    const char *trusted; /* the certificate file that daemon_call is to trust, if any */

    int log_fd; /* a file in memory, which takes the daemon's stdout and stderr */
    char *log;
    void *curl;
};

/* Runs `moed serve --port 0 ARGUMENTS...`, and waits until the daemon is ready. Leading arguments
 * such as "MOED_API_KEY=secret" are set in its environment. arguments may be NULL. */
struct daemon *daemon_start(const char *const *arguments);

/* Like daemon_start, but returns once the port is open, when the weights may still be loading. */
struct daemon *daemon_launch(const char *const *arguments);

/* Runs `moed ARGUMENTS...` and waits for nothing. */
struct daemon *daemon_spawn(const char *const *arguments);

/* Like daemon_spawn, but stdout and stderr go to the descriptor output, so daemon_log is empty. */
struct daemon *daemon_spawn_into(int output, const char *const *arguments);

/* Like daemon_spawn, but runs `moed-load ARGUMENTS...`. $MOED_LOAD is that program's path. */
struct daemon *load_spawn(const char *const *arguments);

/* Waits for the process to exit, and returns its exit code. Death by a signal fails the test. */
int daemon_wait(struct daemon *daemon);

/* Sends SIGTERM and expects exit code 0, unless daemon_wait has seen the exit. Frees the daemon. */
void daemon_stop(struct daemon *daemon);

/* All that the process has printed so far. The text lasts until the next call. */
const char *daemon_log(struct daemon *daemon);

/* Waits until the log holds text, and returns a pointer to that text in the log. */
const char *daemon_await_log(struct daemon *daemon, const char *text);

/* The number on a line of /proc/PID/status, such as "VmHWM" (in KiB) or "Threads". */
size_t daemon_status(const struct daemon *daemon, const char *name);

/* The CPU time that all the process's threads have used so far. */
long daemon_cpu_nanoseconds(const struct daemon *daemon);

/* Runs `moed ARGUMENTS...`, and expects this exit code and one line of output that holds text. */
void assert_exits(const char *const *arguments, int code, const char *text);

/* Like assert_exits, for a process that has already been spawned. Frees the daemon. */
void assert_ends(struct daemon *daemon, int code, const char *text);

struct answer {
    long code;
    char head[2048]; /* the status line and the headers */
    char *body;      /* a NUL follows its size bytes */
    size_t size;
};

/* These send one HTTP request, over the daemon's one kept-alive connection, and return the reply.
 * headers is a LIST, or NULL. Release the reply with answer_free. */
struct answer daemon_call(struct daemon *daemon, const char *method, const char *path,
                          const char *const *headers, const void *body, size_t size);
struct answer daemon_get(struct daemon *daemon, const char *path);
struct answer daemon_post(struct daemon *daemon, const char *path, const char *text);

/* A figure from /v1/stats, such as "queue", "tokens". */
size_t daemon_figure(struct daemon *daemon, const char *group, const char *name);

/* Polls /v1/stats until the figure is between least and most, inclusive. */
void daemon_await_figure(struct daemon *daemon, const char *group, const char *name, size_t least,
                         size_t most);

void answer_free(struct answer answer);

/* Expects a 200 in JSON, frees the answer, and returns its parsed body. */
json_t *answer_json(struct answer answer);

/* Expects this status code and a body that holds text, and frees the answer. */
void assert_answer(struct answer answer, long code, const char *text);

/* Like assert_answer, but the body must be {"error": MESSAGE}, and text must be in the message. A
 * 503 must also have a Retry-After header. */
void assert_error(struct answer answer, long code, const char *text);

/* Expects part to occur in text, and shows both strings if it does not. */
void assert_holds(const char *text, const char *part);
