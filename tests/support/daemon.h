/* daemon.h - starts the real daemon, $MOED, and talks to it with libcurl.
 *
 * Whatever goes wrong fails the test. A daemon never outlives the test program.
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
    char unix_path[128]; /* empty, unless it listens there */
    const char *trusted; /* the certificate file that daemon_call is to trust, if any */

    int log_fd; /* of its stdout and stderr */
    char *log;
    void *curl;
};

/* Runs `moed serve --port 0 ARGUMENTS...`, and waits until it is ready. Leading arguments such as
 * "MOED_API_KEY=secret" are set in its environment. arguments may be NULL. */
struct daemon *daemon_start(const char *const *arguments);

/* The same, but it only waits until the port is open. */
struct daemon *daemon_launch(const char *const *arguments);

/* Runs `moed ARGUMENTS...` and waits for nothing. */
struct daemon *daemon_spawn(const char *const *arguments);

/* The same, with its stdout and stderr on that descriptor, so that daemon_log stays empty. */
struct daemon *daemon_spawn_into(int output, const char *const *arguments);

/* As daemon_spawn, for `moed-load ARGUMENTS...`, which is $MOED_LOAD. */
struct daemon *load_spawn(const char *const *arguments);

/* Waits for it to exit, and returns its exit code. */
int daemon_wait(struct daemon *daemon);

/* Sends SIGTERM unless it has been waited for, expects exit code 0, and frees it. */
void daemon_stop(struct daemon *daemon);

/* All that it has written so far. The text lasts until the next call. */
const char *daemon_log(struct daemon *daemon);

/* Waits until the log holds text, and returns where. */
const char *daemon_await_log(struct daemon *daemon, const char *text);

/* The number on a line of /proc/PID/status, such as "VmHWM" (in KiB) or "Threads". */
size_t daemon_status(const struct daemon *daemon, const char *name);

/* Runs `moed ARGUMENTS...`, and expects that exit code and one line, which holds text. */
void assert_exits(const char *const *arguments, int code, const char *text);

/* The same of a program that has been spawned. It frees it. */
void assert_ends(struct daemon *daemon, int code, const char *text);

struct answer {
    long code;
    char head[2048]; /* the status line and the headers */
    char *body;      /* a NUL follows its size bytes */
    size_t size;
};

/* Calls go over one kept-alive connection. headers is a LIST, or NULL. */
struct answer daemon_call(struct daemon *daemon, const char *method, const char *path,
                          const char *const *headers, const void *body, size_t size);
struct answer daemon_get(struct daemon *daemon, const char *path);
struct answer daemon_post(struct daemon *daemon, const char *path, const char *text);

/* A figure from /v1/stats, such as "queue", "tokens". */
size_t daemon_figure(struct daemon *daemon, const char *group, const char *name);

/* Waits until that figure is within least and most. */
void daemon_await_figure(struct daemon *daemon, const char *group, const char *name, size_t least,
                         size_t most);

void answer_free(struct answer answer);

/* These free the answer. The first returns the body of a 200; the second expects that code and
 * text in the body; the third expects {"error": ...}, with text in the message. */
json_t *answer_json(struct answer answer);
void assert_answer(struct answer answer, long code, const char *text);
void assert_error(struct answer answer, long code, const char *text);

/* Fails with both in the message, unless text holds part. */
void assert_holds(const char *text, const char *part);
