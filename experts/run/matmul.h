/* matmul.h - multiplies some tokens by some panels of a matrix, on one thread. Nothing else calls a
 * kernel. */
#pragma once

#include "experts/formats/matrix.h"
#include "experts/kernels/kernel.h"
#include "experts/threads/team.h"

struct matmul {
    const struct matrix *matrix;
    const struct kernel *kernel;
    size_t first_panel, panels;
    const uint8_t *x; /* [step][token] blocks of the kernel's operand */
    size_t tokens;
    float *sums;               /* out: [panel][token][PANEL_ROWS] */
    const uint8_t *next;       /* the weights that this thread will read afterwards, if it knows */
    const struct seat *pauses; /* NULL, or the thread's seat, to call team_pause between panels */
};

/* Overwrites the job's sums with the products of its panels and its tokens, with no bias. */
void matmul(const struct matmul *job);

/* Prefetches the first PREFETCH_BYTES of what a job will read. It is not needed if the thread's
 * last job named those bytes as its next. */
void matmul_warm(const uint8_t *first, size_t bytes);
