#include "base/log.h"

#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#include "base/spool.h"
#include "base/text.h"

enum { MAX_MESSAGE = 1280, MAX_LINE = 8192 };

const char *const log_format_names[LOG_FORMAT_COUNT] = {"text", "json"};

static const char *const level_names[] = {"info", "warning", "error"};
static enum log_format chosen_format;
static struct spool *spool;   /* NULL until log_start_spool */
static atomic_size_t dropped; /* lines that the log has not yet reported as lost */

void log_use(enum log_format format)
{
    chosen_format = format;
}

bool log_start_spool(void)
{
    spool = spool_start(STDERR_FILENO);
    return spool;
}

/* Writes the present time in UTC, as ISO 8601 with milliseconds. */
static void print_time(char *out, size_t size)
{
    struct timespec now;
    struct tm utc;

    clock_gettime(CLOCK_REALTIME, &now);
    size_t length = strftime(out, size, "%FT%T", gmtime_r(&now.tv_sec, &utc));
    snprintf(out + length, size - length, ".%03ldZ", now.tv_nsec / 1000000);
}

/* Writes a value as compact ASCII JSON, or an empty string if that does not fit. */
static void print_json(const json_t *json, char out[MAX_LINE])
{
    size_t flags = JSON_ENCODE_ANY | JSON_COMPACT | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(9);
    size_t length = json_dumpb(json, out, MAX_LINE, flags);

    out[length < MAX_LINE ? length : 0] = '\0';
}

/* Formats a log entry as one JSON object: time, level, message, and the members of fields. The line
 * is left empty if memory runs out or the entry does not fit. */
static void print_as_json(const char *time, const char *level, const char *message, json_t *fields,
                          char line[MAX_LINE])
{
    json_t *entry = json_pack("{ss ss ss}", "time", time, "level", level, "message", message);

    json_object_update(entry, fields);
    print_json(entry, line);
    json_decref(entry);
}

/* Formats a log entry as "TIME LEVEL MESSAGE key=value ...". */
static void print_as_text(const char *time, const char *level, const char *message, json_t *fields,
                          char line[MAX_LINE])
{
    int length = snprintf(line, MAX_LINE, "%s %-7s %s", time, level, message);
    char printed[MAX_LINE];
    const char *key;
    json_t *value;

    json_object_foreach (fields, key, value) {
        print_json(value, printed);
        if (length < MAX_LINE)
            length += snprintf(line + length, MAX_LINE - (size_t)length, " %s=%s", key, printed);
    }
}

/* Sends a line to the spool if there is one, and else to stderr. Returns false if the line was
 * dropped. */
static bool write_line(const char *line)
{
    return spool ? spool_line(spool, line) : fprintf(stderr, "%s\n", line) > 0;
}

/* Stamps an entry with the time, formats it and writes it. Returns false if it was dropped. */
static bool write_entry(enum log_level level, const char *message, json_t *fields)
{
    char time[48], line[MAX_LINE];

    print_time(time, sizeof time);
    (chosen_format == LOG_JSON ? print_as_json : print_as_text)(time, level_names[level], message,
                                                                fields, line);
    return !*line || write_line(line);
}

/* Logs how many lines have been dropped since the last such report, if any were. */
static void report_dropped(void)
{
    size_t count = atomic_exchange(&dropped, 0);
    char message[128];

    if (count == 0)
        return;
    snprintf(message, sizeof message, "log lines dropped while stderr was not being read: %zu",
             count);
    if (!write_entry(LOG_WARNING, message, NULL))
        dropped += count;
}

/* Formats a message, replaces its unprintable characters, and logs it, or counts it as dropped. If
 * earlier lines were dropped, a warning that says how many goes first. */
PRINTF(3, 0)
static void log_entry(enum log_level level, json_t *fields, const char *format, va_list arguments)
{
    char message[MAX_MESSAGE];

    vsnprintf(message, sizeof message, format, arguments);
    make_printable(message);
    report_dropped();
    if (!write_entry(level, message, fields))
        dropped++;
}

void log_line(enum log_level level, const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    log_entry(level, NULL, format, arguments);
    va_end(arguments);
}

void log_fields(enum log_level level, json_t *fields, const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    log_entry(level, fields, format, arguments);
    va_end(arguments);
    json_decref(fields);
}

void log_fatal(const char *message)
{
    char line[MAX_MESSAGE];

    if (chosen_format == LOG_JSON) {
        log_line(LOG_ERROR, "%s", message);
    } else {
        snprintf(line, sizeof line, "moed: %s", message);
        make_printable(line);
        write_line(line);
    }
}

void log_flush(void)
{
    if (spool)
        spool_flush(spool);
}
