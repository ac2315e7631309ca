/* test.h - cmocka, with the headers that it needs. Tests include this one in its place. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include "base/error.h"
#undef fail /* cmocka has its own macro of that name */

#include <cmocka.h>

/* Fails the test with the error's message unless a call returns OK. The call must be given &err. */
#define assert_ok(call)                  \
    do {                                 \
        if ((call) != OK)                \
            fail_msg("%s", err.message); \
    } while (0)
