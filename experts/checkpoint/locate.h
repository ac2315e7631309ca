/* locate.h - finds one matrix among the tensors, with whatever scales it is stored. */
#pragma once

#include "experts/checkpoint/names.h"

struct wanted {
    const char *name;  /* of the unquantized tensor; its companions' names follow from that */
    size_t rows, cols; /* outputs and inputs; a vector is one row */
    size_t stack, at; /* unless stack is 0, the tensor holds so many matrices, and this one is at */
    bool transposed;  /* the file has [cols][rows] */
};

MUST_CHECK enum status locate_matrix(struct catalog *c, const struct model_config *config,
                                     const struct wanted *w, struct stored *matrix,
                                     struct error *err);

/* A bias or the like, which is never quantized. */
MUST_CHECK enum status locate_vector(struct catalog *c, const struct wanted *w,
                                     struct stored *vector, struct error *err);

/* Every other row from first, or else the first (0) or second (1) half of the rows. */
MUST_CHECK enum status take_half(struct stored *matrix, unsigned half, bool interleaved,
                                 struct error *err);
