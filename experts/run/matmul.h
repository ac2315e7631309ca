/* matmul.h - the one driver: some panels of a matrix times some tokens, on one thread. */
#pragma once

#include "experts/formats/matrix.h"
#include "experts/kernels/kernel.h"

struct matmul {
    const struct matrix *matrix;
    const struct kernel *kernel;
    size_t first_panel, panels;
    const uint8_t *x; /* [step][token] blocks of the kernel's operand */
    size_t tokens;
    float *sums;         /* out: [panel][token][PANEL_ROWS] */
    const uint8_t *next; /* the weights that this thread will read afterwards, if it knows */
};

void matmul(const struct matmul *job);

/* Starts fetching the front of what a job will read, where no other job's next covers it. */
void matmul_warm(const uint8_t *first, size_t bytes);
