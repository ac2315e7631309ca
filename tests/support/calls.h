/* calls.h - what the library's tests share. They call moed.h as another program would, on random
 * inputs, and compare the results with float64 arithmetic. */
#pragma once

#include <string.h>

#include "base/compiler.h"
#include "tests/support/memory.h"
#include "tests/support/reference.h"
#include "tests/support/synthetic.h"
#include "tests/support/test.h"

/* The call inside either macro below must be given this for its message. */
static char error[MOED_ERROR_BYTES];

#define assert_works(call)         \
    do {                           \
        if ((call) != MOED_OK)     \
            fail_msg("%s", error); \
    } while (0)

#define assert_refused(call, status, text)                   \
    do {                                                     \
        assert_int_equal(call, status);                      \
        if (!strstr(error, text))                            \
            fail_msg("expected \"%s\" in: %s", text, error); \
    } while (0)

static const struct moed_activation silu = {MOED_SWISH, .beta = 1};

struct moed_workspace *create_workspace(const struct moed_model *model, unsigned threads,
                                        size_t batch_tokens);

/* Packs a tensor on 2 threads. isa and memory are as in struct moed_packing. */
struct moed_matrices *pack_tensor(const struct moed_tensor *tensor, const char *isa, void *memory);

/* Multiplies random tokens by random choices among the matrices, which were packed from tensor. */
void check_product(struct moed_workspace *workspace, const struct random_tensor *tensor,
                   const struct moed_matrices *matrices, size_t tokens, unsigned top_k);

/* What a span asks for. The first three are MOED_PROJECT, with that enum moed_projection. */
enum ask { MERGED = MOED_PROJECTION_COUNT, UNMERGED, REQUEST_COUNT };

/* A span of random tokens, experts and weights, with room for its results. */
struct moed_span create_span(const struct reference *r, unsigned request, size_t tokens,
                             unsigned top_k, const struct moed_activation *activation);
void destroy_span(const struct reference *r, const struct moed_span *span);

/* Compares a span that has run with the reference. */
void check_span(const struct reference *r, const struct moed_span *span);

/* Creates a span, runs it, checks it and destroys it. */
void check_request(struct moed_workspace *workspace, const struct moed_layer *layer,
                   const struct reference *r, unsigned request, size_t tokens, unsigned top_k,
                   const struct moed_activation *activation);
