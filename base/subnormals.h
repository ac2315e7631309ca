/* subnormals.h - flushing subnormal floats to zero, because many CPUs are far slower on them.
 *
 * float_mode and set_float_mode read and write the floating-point control register. Each thread has
 * its own, so each member of a team must set the mode for itself.
 */
#pragma once

#include <stdint.h>

#if defined(__x86_64__)

#include <xmmintrin.h>

enum { FLUSH_SUBNORMALS = 0x8040 }; /* MXCSR's FTZ and DAZ */

static inline uint64_t float_mode(void)
{
    return _mm_getcsr();
}

static inline void set_float_mode(uint64_t mode)
{
    _mm_setcsr((unsigned)mode);
}

#elif defined(__aarch64__)

enum { FLUSH_SUBNORMALS = 1 << 24 }; /* FPCR's FZ */

static inline uint64_t float_mode(void)
{
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}

static inline void set_float_mode(uint64_t mode)
{
    __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}

#else
#error "moed runs on x86-64 and AArch64"
#endif

/* Starts flushing on this thread, and returns the mode to give to set_float_mode afterwards. */
static inline uint64_t flush_subnormals(void)
{
    uint64_t before = float_mode();

    set_float_mode(before | FLUSH_SUBNORMALS);
    return before;
}
