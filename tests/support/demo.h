/* demo.h - the demo model, served for a whole group of tests, and some tokens for it. */
#pragma once

#include "tests/support/bodies.h"
#include "tests/support/test.h"

#define FORWARD          "/v1/layers/0/forward"
#define ROUTE            "/v1/layers/0/route"
#define TOKEN            "[1, -2, 0.25, 0.5, 0, 1, 0.5, -0.5]"
#define WANT_SAFETENSORS "Accept: application/x-safetensors"

enum { WIDTH = 8, TOKENS = 6, VALUES = TOKENS * WIDTH, NPY_HEADER = 128 };

static struct daemon *moed;
static float x[VALUES];     /* every float type holds these exactly */
static struct answer usual; /* the reply to x, as safetensors */

static inline int demo_start(void **state)
{
    (void)state;
    moed = daemon_start(NULL);
    for (int i = 0; i < VALUES; i++)
        x[i] = (float)(i * 37 % 61 - 30) / 16;
    usual = post_body(moed, FORWARD, tokens_as_safetensors(x, TOKENS, WIDTH), NULL);
    return 0;
}

static inline int demo_stop(void **state)
{
    (void)state;
    answer_free(usual);
    daemon_stop(moed);
    return 0;
}

static inline struct answer post_pieces(const char *path, const struct piece *pieces, size_t count)
{
    return post_body(moed, path, safetensors_body(pieces, count), NULL);
}
