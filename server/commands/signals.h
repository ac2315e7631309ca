/* signals.h - the signals that stop the daemon. There are no handlers: every thread blocks them,
 * and one thread at a time waits for them with the functions below. */
#pragma once

#include <stdbool.h>

/* Blocks the stop signals, and ignores SIGPIPE. Call it before any other thread starts, so that
 * they all inherit the mask. */
void signals_block(void);

/* Waits for SIGTERM, SIGINT or SIGHUP, and returns its name. Under nohup, SIGHUP stays ignored. */
const char *signals_await_stop(void);

/* Waits for up to seconds, which is less than 1, and returns whether a further SIGTERM or SIGINT
 * came. SIGHUP does not count, because closing one terminal can send it twice. */
bool signals_await_hurry(double seconds);
