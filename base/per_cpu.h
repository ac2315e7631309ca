/* per_cpu.h - PER_CPU compiles a function three times, with all that it calls in its file inlined:
 * for AVX-512, for AVX2 and for plain x86-64. The program picks a version as it starts, and all
 * three give the same bits. Sanitized builds have only the plain version, which is how that one
 * gets tested. */
#pragma once

#if defined(__x86_64__) && __GNUC__ >= 12 && !defined(__SANITIZE_ADDRESS__) && \
    !defined(__SANITIZE_THREAD__)
#define PER_CPU_CLONES 1
#define PER_CPU \
    __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default"), flatten))
#else
#define PER_CPU_CLONES 0
#define PER_CPU
#endif
