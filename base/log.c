#include "base/log.h"

#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#include "base/text.h"

enum { MAX_MESSAGE = 1280, MAX_LINE = 8192, PATIENCE_MS = 50 };

const char *const log_format_names[LOG_FORMAT_COUNT] = {"text", "json"};

static const char *const level_names[] = {"info", "warning", "error"};
static enum log_format chosen_format;

void log_use(enum log_format format)
{
    chosen_format = format;
}

static void print_time(char *out, size_t size)
{
    struct timespec now;
    struct tm utc;

    clock_gettime(CLOCK_REALTIME, &now);
    size_t length = strftime(out, size, "%FT%T", gmtime_r(&now.tv_sec, &utc));
    snprintf(out + length, size - length, ".%03ldZ", now.tv_nsec / 1000000);
}

/* Leaves out empty if the JSON does not fit. */
static void print_json(const json_t *json, char out[MAX_LINE])
{
    size_t flags = JSON_ENCODE_ANY | JSON_COMPACT | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(9);
    size_t length = json_dumpb(json, out, MAX_LINE, flags);

    out[length < MAX_LINE ? length : 0] = '\0';
}

/* Lines are lost while nobody reads them, since a full pipe must not stop the daemon. */
static void write_line(const char *line)
{
    static bool stalled;
    struct pollfd out = {STDERR_FILENO, POLLOUT, 0};

    flockfile(stderr);
    stalled = poll(&out, 1, stalled ? 0 : PATIENCE_MS) == 0;
    if (!stalled)
        fprintf(stderr, "%s\n", line);
    funlockfile(stderr);
}

static void write_json(const char *time, const char *level, const char *message, json_t *fields)
{
    json_t *entry = json_pack("{ss ss ss}", "time", time, "level", level, "message", message);
    char line[MAX_LINE];

    json_object_update(entry, fields);
    print_json(entry, line);
    json_decref(entry);
    if (*line)
        write_line(line);
}

static void write_text(const char *time, const char *level, const char *message, json_t *fields)
{
    char line[MAX_LINE], printed[MAX_LINE];
    int length = snprintf(line, sizeof line, "%s %-7s %s", time, level, message);
    const char *key;
    json_t *value;

    json_object_foreach (fields, key, value) {
        print_json(value, printed);
        if (length < MAX_LINE)
            length += snprintf(line + length, sizeof line - (size_t)length, " %s=%s", key, printed);
    }
    write_line(line);
}

PRINTF(3, 0)
static void write_entry(enum log_level level, json_t *fields, const char *format, va_list arguments)
{
    char time[48], message[MAX_MESSAGE];

    print_time(time, sizeof time);
    vsnprintf(message, sizeof message, format, arguments);
    make_printable(message);
    (chosen_format == LOG_JSON ? write_json : write_text)(time, level_names[level], message,
                                                          fields);
}

void log_line(enum log_level level, const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    write_entry(level, NULL, format, arguments);
    va_end(arguments);
}

void log_fields(enum log_level level, json_t *fields, const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    write_entry(level, fields, format, arguments);
    va_end(arguments);
    json_decref(fields);
}
