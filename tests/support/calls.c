#include "tests/support/calls.h"

#include <stdio.h>
#include <stdlib.h>

#include "tests/support/tolerance.h"

static void assert_close(const float *actual, const double *expected, size_t count, double typical,
                         const char *what)
{
    double found = relative_error(actual, expected, count);

    if (!(found < 2 * typical))
        fail_msg("%s: the error is %g, where %g is typical", what, found, typical);
}

/* The floats end at a page that faults. Release them with guarded_free. */
static float *random_inputs(size_t count)
{
    float *x = guarded_alloc(count);

    for (size_t i = 0; i < count; i++)
        x[i] = random_bell();
    return x;
}

/* A token may get the same choice twice. The caller frees the array. */
static int32_t *random_choices(size_t count, size_t limit)
{
    int32_t *choices = zeroed(count, sizeof *choices);

    for (size_t i = 0; i < count; i++)
        choices[i] = (int32_t)random_below((unsigned)limit);
    return choices;
}

struct moed_workspace *create_workspace(const struct moed_model *model, unsigned threads,
                                        size_t batch_tokens)
{
    struct moed_workspace *workspace = NULL;

    assert_works(moed_workspace_create(model, threads, batch_tokens, &workspace, error));
    return workspace;
}

struct moed_matrices *pack_tensor(const struct moed_tensor *tensor, const char *isa, void *memory)
{
    struct moed_matrices *matrices = NULL;

    assert_works(
        moed_pack(tensor, &(struct moed_packing){isa, 2, .memory = memory}, &matrices, error));
    return matrices;
}

void check_product(struct moed_workspace *workspace, const struct random_tensor *tensor,
                   const struct moed_matrices *matrices, size_t tokens, unsigned top_k)
{
    const size_t rows = tensor->tensor.rows, cols = tensor->tensor.cols;
    const size_t pairs = tokens * (top_k ? top_k : 1);
    int32_t *choices = random_choices(pairs, tensor->tensor.count);
    float *x = random_inputs(tokens * cols), *y = guarded_alloc(pairs * rows);
    double *input = zeroed(cols, sizeof *input), *expected = zeroed(pairs * rows, sizeof *expected);
    const struct moed_product product = {
        matrices, tokens, top_k, tensor->tensor.count > 1 ? choices : NULL, x, y};

    assert_works(moed_multiply(workspace, &product, error));
    for (size_t pair = 0; pair < pairs; pair++) {
        for (size_t c = 0; c < cols; c++)
            input[c] = x[pair / (pairs / tokens) * cols + c];
        random_tensor_multiply(tensor, (size_t)choices[pair], input, expected + pair * rows);
    }
    assert_close(y, expected, pairs * rows, product_error(tensor->type->format),
                 tensor->type->name);
    guarded_free(x, tokens * cols);
    guarded_free(y, pairs * rows);
    free(choices);
    free(input);
    free(expected);
}

struct moed_span create_span(const struct reference *r, unsigned request, size_t tokens,
                             unsigned top_k, const struct moed_activation *activation)
{
    struct moed_span span = {
        .operation = request < MERGED ? MOED_PROJECT : MOED_EXPERTS,
        .projection = request < MERGED ? request : MOED_GATE,
        .tokens = tokens,
        .top_k = top_k,
        .experts = random_choices(tokens * top_k, r->options.count),
        .weights = request == MERGED ? random_inputs(tokens * top_k) : NULL,
        .activation = activation,
    };

    span.x = random_inputs(tokens * reference_inputs(r, &span));
    span.y = guarded_alloc(tokens * reference_outputs(r, &span));
    return span;
}

void destroy_span(const struct reference *r, const struct moed_span *span)
{
    guarded_free((float *)span->x, span->tokens * reference_inputs(r, span));
    guarded_free(span->y, span->tokens * reference_outputs(r, span));
    if (span->weights)
        guarded_free(span->weights, span->tokens * span->top_k);
    free(span->experts);
}

void check_span(const struct reference *r, const struct moed_span *span)
{
    double *expected = reference_run(r, span);
    char what[128];

    snprintf(what, sizeof what, "operation %d, %zu tokens, top-%u of [%zu, %zu, %zu] %s",
             span->operation, span->tokens, span->top_k, r->options.count, r->options.d_hidden,
             r->options.d_model, r->options.types[MOED_UP]);
    assert_int_equal(span->overflow, span->tokens);
    assert_close(span->y, expected, span->tokens * reference_outputs(r, span),
                 reference_error(r, span), what);
    free(expected);
}

void check_request(struct moed_workspace *workspace, const struct moed_layer *layer,
                   const struct reference *r, unsigned request, size_t tokens, unsigned top_k,
                   const struct moed_activation *activation)
{
    struct moed_span span = create_span(r, request, tokens, top_k, activation);

    assert_works(moed_run(workspace, layer, &span, 1, error));
    check_span(r, &span);
    destroy_span(r, &span);
}
