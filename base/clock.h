/* clock.h - the time, for measuring intervals. */
#pragma once

#include <time.h>

/* Seconds since an arbitrary moment. It never goes back. */
static inline double clock_now(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}
