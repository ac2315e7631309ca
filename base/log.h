/* log.h - one line on stderr for each event, as text or JSON. Any thread may log, and no
 * argument can break or forge a line. */
#pragma once

#include <jansson.h>
#include <stdbool.h>

#include "base/compiler.h"

enum log_format { LOG_TEXT, LOG_JSON, LOG_FORMAT_COUNT };
enum log_level { LOG_INFO, LOG_WARNING, LOG_ERROR };

/* As --log-format spells them. */
extern const char *const log_format_names[LOG_FORMAT_COUNT];

/* Chooses text or JSON for all later lines. Call it before other threads start. */
void log_use(enum log_format format);

/* From now on, lines go through a spool (spool.h), so a stderr that nobody reads holds up no
 * caller. Lines that do not fit in the spool are dropped, and a later line says how many. Call it
 * before other threads start, and call log_flush before exiting. Returns false on failure. */
MUST_CHECK bool log_start_spool(void);

/* Gives the lines that are still in the spool a short time to be written. */
void log_flush(void);

/* Says why the program is about to exit: as "moed: MESSAGE", or in JSON as an error. */
void log_fatal(const char *message);

/* Logs a formatted message with the time and the level. Unprintable characters become '?', and a
 * very long message is cut short. */
PRINTF(2, 3) void log_line(enum log_level level, const char *format, ...);

/* Logs a formatted message, followed by the members of the JSON object `fields`. It takes ownership
 * of fields, which may be NULL. */
PRINTF(3, 4) void log_fields(enum log_level level, json_t *fields, const char *format, ...);
