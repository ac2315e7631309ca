/* bodies.h - builds request bodies and takes replies apart, without the daemon's own writers. */
#pragma once

#include <stdint.h>

#include "tests/support/daemon.h"

/* Free its bytes. */
struct body {
    const char *content_type; /* the whole header */
    char *bytes;
    size_t size;
};

/* A tensor as safetensors describes it. */
struct piece {
    const char *name;
    char dtype[8];  /* such as "F32" */
    char shape[64]; /* such as "[2,8]" */
    const void *data;
    size_t size;
};

/* Seeded values between -2 and 2. Free them. */
float *random_floats(uint64_t seed, size_t count);

struct body safetensors_body(const struct piece *pieces, size_t count);
struct body npy_body(const char *descr, bool fortran_order, const char *shape, const void *data,
                     size_t size);

/* [tokens][width], as f32. */
struct body tokens_as_json(const float *x, size_t tokens, size_t width);
struct body tokens_as_safetensors(const float *x, size_t tokens, size_t width);
struct body tokens_as_npy(const float *x, size_t tokens, size_t width);

/* Posts the body and frees it. header is one more header, or NULL. */
struct answer post_body(struct daemon *daemon, const char *path, struct body body,
                        const char *header);

/* The tensor of that name in a safetensors file, which must have it. */
struct piece piece_of(const char *bytes, size_t size, const char *name);

/* The same in a reply, which must be a 200. */
struct piece answer_piece(const struct answer *answer, const char *name);

/* Expects a 200 whose body is that of expected, and frees it. */
void assert_same(struct answer answer, struct answer expected);

/* Copies out the numbers in nested JSON lists, and returns the end of the copy. */
float *flatten(const json_t *lists, float *out);
