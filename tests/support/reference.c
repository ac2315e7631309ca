#include "tests/support/reference.h"

#include <stdlib.h>

#include "tests/support/memory.h"
#include "tests/support/synthetic.h"
#include "tests/support/tolerance.h"

static float *draw_floats(size_t count, float mean, float deviation)
{
    float *values = zeroed(count, sizeof *values);

    for (size_t i = 0; i < count; i++)
        values[i] = mean + deviation * random_bell();
    return values;
}

static size_t rows_of(const struct reference_options *o, enum moed_projection p)
{
    return p == MOED_DOWN ? o->d_model : o->d_hidden;
}

static size_t cols_of(const struct reference_options *o, enum moed_projection p)
{
    return p == MOED_DOWN ? o->d_hidden : o->d_model;
}

/* The projection whose tensor holds projection p's rows. */
static enum moed_projection holder_of(const struct reference_options *o, enum moed_projection p)
{
    return p == MOED_GATE && (o->fused || !o->types[MOED_GATE]) ? MOED_UP : p;
}

struct reference reference_create(struct reference_options o)
{
    struct reference r = {.options = o};

    for (enum moed_projection p = 0; p < MOED_PROJECTION_COUNT; p++) {
        size_t rows = rows_of(&o, p) * (o.fused && p == MOED_UP ? 2 : 1);
        if (holder_of(&o, p) != p)
            continue;
        r.tensors[p] = random_tensor_create(o.types[p], o.count, rows, cols_of(&o, p), 0);
        r.biases[p] = o.biased ? draw_floats(o.count * rows, 0, 0.25F) : NULL;
        r.scales[p] = o.scaled ? draw_floats(o.count, 1, 0.25F) : NULL;
    }
    return r;
}

void reference_destroy(struct reference *reference)
{
    for (enum moed_projection p = 0; p < MOED_PROJECTION_COUNT; p++) {
        random_tensor_destroy(&reference->tensors[p]);
        free(reference->biases[p]);
        free(reference->scales[p]);
    }
}

/* Returns one projection of one expert, in an array that the caller frees. A bare projection leaves
 * out the scale and the bias. */
static double *project(const struct reference *r, enum moed_projection p, size_t expert,
                       const double *x, bool bare)
{
    const enum moed_projection holder = holder_of(&r->options, p);
    const size_t rows = rows_of(&r->options, p), cols = cols_of(&r->options, p);
    const size_t first =
        expert * r->tensors[holder].tensor.rows + (r->options.fused && p == MOED_UP ? rows : 0);
    double *y = zeroed(rows, sizeof *y);

    multiply_doubles(r->tensors[holder].values + first * cols, rows, cols, x, y);
    for (size_t i = 0; i < rows && !bare; i++) {
        y[i] *= r->scales[holder] ? r->scales[holder][expert] : 1;
        y[i] += r->biases[holder] ? r->biases[holder][first + i] : 0;
    }
    return y;
}

/* Returns one expert's output, which the caller frees. */
static double *run_expert(const struct reference *r, size_t expert, struct moed_activation a,
                          const double *x)
{
    const double limit = a.limit > 0 ? a.limit : INFINITY;
    double *gate = r->options.types[MOED_GATE] ? project(r, MOED_GATE, expert, x, false) : NULL;
    double *hidden = project(r, MOED_UP, expert, x, false);

    for (size_t i = 0; i < r->options.d_hidden; i++)
        hidden[i] = gate ? activation_value(a, fmin(gate[i], limit)) *
                               (fmax(fmin(hidden[i], limit), -limit) + a.up_offset)
                         : activation_value(a, hidden[i]);

    double *y = project(r, MOED_DOWN, expert, hidden, false);
    free(hidden);
    free(gate);
    return y;
}

static bool is_merged(const struct moed_span *span)
{
    return span->operation != MOED_PROJECT && span->weights;
}

/* The floats that one expert gives for one token. */
static size_t expert_outputs(const struct reference *r, const struct moed_span *span)
{
    return rows_of(&r->options, span->operation == MOED_PROJECT ? span->projection : MOED_DOWN);
}

size_t reference_inputs(const struct reference *r, const struct moed_span *span)
{
    return cols_of(&r->options, span->operation == MOED_PROJECT ? span->projection : MOED_UP);
}

size_t reference_outputs(const struct reference *r, const struct moed_span *span)
{
    return expert_outputs(r, span) * (is_merged(span) ? 1 : span->top_k);
}

double *reference_run(const struct reference *r, const struct moed_span *span)
{
    const size_t inputs = reference_inputs(r, span), outputs = expert_outputs(r, span);
    double *x = zeroed(inputs, sizeof *x);
    double *y = zeroed(span->tokens * reference_outputs(r, span), sizeof *y);

    for (size_t pair = 0; pair < span->tokens * span->top_k; pair++) {
        const size_t token = pair / span->top_k, expert = (size_t)span->experts[pair];
        for (size_t i = 0; i < inputs; i++)
            x[i] = span->x[token * inputs + i];

        double *own = span->operation == MOED_PROJECT
                          ? project(r, span->projection, expert, x, true)
                          : run_expert(r, expert, *span->activation, x);
        for (size_t i = 0; i < outputs; i++) {
            if (is_merged(span))
                y[token * outputs + i] += span->weights[pair] * own[i];
            else
                y[pair * outputs + i] = own[i];
        }
        free(own);
    }
    free(x);
    return y;
}

double reference_error(const struct reference *r, const struct moed_span *span)
{
    enum format_id format[MOED_PROJECTION_COUNT];

    for (enum moed_projection p = 0; p < MOED_PROJECTION_COUNT; p++)
        format[p] = r->tensors[holder_of(&r->options, p)].type->format;
    if (span->operation == MOED_PROJECT)
        return product_error(format[span->projection]);
    return expert_error(format[MOED_GATE], format[MOED_UP], format[MOED_DOWN]);
}
