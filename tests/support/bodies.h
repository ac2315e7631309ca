/* bodies.h - builds request bodies and takes replies apart, without the daemon's own writers. */
#pragma once

#include <stdint.h>

#include "tests/support/daemon.h"

/* A request's body. Whoever gets one from a function below frees its bytes. */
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

/* Returns seeded values between -2 and 2, which the caller frees. */
float *random_floats(uint64_t seed, size_t count);

struct body safetensors_body(const struct piece *pieces, size_t count);
struct body npy_body(const char *descr, bool fortran_order, const char *shape, const void *data,
                     size_t size);

/* Each makes a request whose only field is the f32 array x[tokens][width]. */
struct body tokens_as_json(const float *x, size_t tokens, size_t width);
struct body tokens_as_safetensors(const float *x, size_t tokens, size_t width);
struct body tokens_as_npy(const float *x, size_t tokens, size_t width);

/* Posts the body and frees its bytes. header is an extra header line, or NULL. */
struct answer post_body(struct daemon *daemon, const char *path, struct body body,
                        const char *header);

/* Finds a tensor by name in a safetensors file, or fails the test. Its data points into bytes. */
struct piece piece_of(const char *bytes, size_t size, const char *name);

/* Like piece_of, for the body of a reply, which must be a 200 in safetensors. */
struct piece answer_piece(const struct answer *answer, const char *name);

/* Expects a 200 with the very bytes of expected's body. Frees answer, but not expected. */
void assert_same(struct answer answer, struct answer expected);

/* Copies out the numbers in nested JSON lists, and returns the end of the copy. */
float *flatten(const json_t *lists, float *out);
