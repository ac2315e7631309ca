/* options.h - every option of every command, from flags, the environment and a file.
 *
 * An option is one member here and one row of the table in options.c. For --max-body-mb, the
 * variable is MOED_MAX_BODY_MB and the file's key is "max-body-mb" or "max_body_mb".
 * Flag beats environment beats file.
 */
#pragma once

#include <jansson.h>
#include <stdio.h>

#include "base/error.h"
#include "config/numbers.h"
#include "experts/moed.h"

/* Bits, so that a row can name several. */
enum command { COMMAND_SERVE = 1, COMMAND_INSPECT = 2, COMMAND_BENCH = 4 };

/* Text that was not given, or is empty, is NULL. */
struct options {
    struct moed_options engine;
    unsigned threads;          /* at least 1 */
    unsigned max_batch_tokens; /* 0 if not given: the model's shape decides */
    bool no_look_ahead;

    const char *name; /* NULL, or a short line of UTF-8 that replaces the model's name */
    const char *host, *unix_path;
    unsigned port;
    const char *tls_cert, *tls_key;
    const char *api_key, *api_key_file; /* at most one of the two */
    bool no_auth;

    unsigned max_queue_tokens;
    unsigned max_body_mb, max_buffer_mb, max_connections; /* 0 if not given: free memory decides */
    unsigned header_seconds, transfer_seconds, idle_seconds, drain_seconds;

    unsigned log_format; /* an enum log_format */
    bool log_requests;

    struct numbers tokens;        /* batch sizes */
    struct numbers thread_counts; /* empty if not given; threads is the largest */
    double seconds;
    bool same_experts;
    bool json;

    unsigned nodes; /* 0 if not given, and so is node_gb */
    double node_gb;
    bool haproxy;
    const char *hosts;

    const char *config;
    json_t *file; /* owns the text that came from the file; the rest is borrowed */
};

/* Fills in the options from flags, MOED_* variables, the --config file and the defaults. arguments
 * are those after the command's name; they and environment end with NULL. An option of other
 * commands is refused as a flag, and ignored elsewhere.
 *
 * It also refuses an API key together with a key file, a TLS certificate or key without the other,
 * and an unprintable --name. Every failure is ERR_USAGE. Call options_release afterwards, whatever
 * the result. */
MUST_CHECK enum status options_parse(enum command command, char *const *arguments,
                                     char *const *environment, struct options *options,
                                     struct error *err);

/* Frees the parsed --config file, and with it the options' strings that came from there. */
void options_release(struct options *options);

/* Lists the command's options, for --help. */
void options_describe(enum command command, FILE *out);
