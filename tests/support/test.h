/* test.h - cmocka, with the headers that it needs. Tests include this one in its place. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include "base/error.h"
#undef fail /* cmocka has its own */

#include <cmocka.h>

/* For a call that was given &err. */
#define assert_ok(call)                  \
    do {                                 \
        if ((call) != OK)                \
            fail_msg("%s", err.message); \
    } while (0)
