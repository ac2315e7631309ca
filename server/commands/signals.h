/* signals.h - the signals that stop the daemon. There are no handlers: every thread blocks them,
 * and one thread at a time waits for them with the functions below. */
#pragma once

#include <stdbool.h>

/* Blocks the stop signals, and ignores SIGPIPE. Call it before any other thread starts, so that
 * they all inherit the mask. */
void signals_block(void);

/* Waits for SIGTERM, SIGINT or SIGHUP, and returns its name. Under nohup, SIGHUP stays ignored. */
const char *signals_await_stop(void);

/* Whether a further SIGTERM or SIGINT comes within that time, which is less than a second. SIGHUP
 * does not count, because closing one terminal can send it twice. */
bool signals_await_hurry(double seconds);
