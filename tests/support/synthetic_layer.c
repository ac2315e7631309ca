#include "tests/support/synthetic_layer.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "tests/support/memory.h"

static struct projection draw_projection(struct synthetic_projection *p,
                                         const struct layer_recipe *r, enum format_id format,
                                         size_t rows, size_t cols)
{
    p->weights = synthetic_create(format, rows, cols, r->group);
    if (r->biased) {
        p->bias = zeroed(round_up(rows, PANEL_ROWS), sizeof *p->bias);
        for (size_t i = 0; i < rows; i++)
            p->bias[i] = random_bell() / 4;
    }
    return (struct projection){.matrix = p->weights.matrix, .bias = p->bias};
}

static struct expert draw_expert(struct synthetic_projection *parts, const struct layer_recipe *r,
                                 size_t hidden)
{
    struct expert expert = {.activation = r->activation};

    if (r->gated)
        expert.gate = draw_projection(&parts[GATE], r, r->formats[GATE], hidden, r->width);
    expert.up = draw_projection(&parts[UP], r, r->formats[UP], hidden, r->width);
    expert.down = draw_projection(&parts[DOWN], r, r->formats[DOWN], r->width, hidden);
    return expert;
}

struct synthetic_layer synthetic_layer_create(struct layer_recipe recipe)
{
    struct synthetic_layer s = {.recipe = recipe};

    s.parts = zeroed(recipe.experts + 1, sizeof *s.parts);
    s.layer = (struct layer){
        .d_model = recipe.width,
        .rule = {.experts = recipe.experts, .top_k = recipe.top_k, .scale = 1},
        .router = draw_projection(&s.router, &recipe, FORMAT_F32, recipe.experts, recipe.width),
        .weights_scale_input = recipe.weights_scale_input,
        .experts = zeroed(recipe.experts, sizeof(struct expert)),
    };
    for (size_t e = 0; e < recipe.experts; e++)
        s.layer.experts[e] = draw_expert(s.parts[e], &recipe, recipe.hidden);
    if (recipe.shared_hidden)
        s.layer.shared = draw_expert(s.parts[recipe.experts], &recipe, recipe.shared_hidden);
    if (recipe.shared_hidden && recipe.gates_shared)
        s.layer.shared_gate = draw_projection(&s.shared_gate, &recipe, FORMAT_F32, 1, recipe.width);
    return s;
}

static void destroy_projection(struct synthetic_projection *p)
{
    synthetic_destroy(&p->weights);
    free(p->bias);
}

void synthetic_layer_destroy(struct synthetic_layer *s)
{
    destroy_projection(&s->router);
    destroy_projection(&s->shared_gate);
    for (size_t e = 0; e <= s->recipe.experts; e++)
        for (enum part part = GATE; part < PARTS; part++)
            destroy_projection(&s->parts[e][part]);
    free(s->parts);
    free(s->layer.experts);
}

/* Returns x times factor, in an array that the caller frees. */
static double *scaled(const float *x, size_t width, double factor)
{
    double *input = zeroed(width, sizeof *input);

    for (size_t i = 0; i < width; i++)
        input[i] = x[i] * factor;
    return input;
}

/* Returns the projection's matrix times input, plus its bias, in an array that the caller frees. */
static double *project(const struct synthetic_projection *p, const double *input)
{
    double *output = zeroed(p->weights.matrix.rows, sizeof *output);

    synthetic_multiply(&p->weights, input, output);
    for (size_t i = 0; p->bias && i < p->weights.matrix.rows; i++)
        output[i] += p->bias[i];
    return output;
}

void synthetic_layer_score(const struct synthetic_layer *s, const float *x, double *scores)
{
    double *input = scaled(x, s->recipe.width, 1), *logits = project(&s->router, input), sum = 0;

    for (size_t e = 0; e < s->recipe.experts; e++)
        sum += exp(logits[e]);
    for (size_t e = 0; e < s->recipe.experts; e++)
        scores[e] = exp(logits[e]) / sum;
    free(logits);
    free(input);
}

/* y += after * expert(before * x) */
static void add_expert(const struct synthetic_layer *s, size_t expert, const float *x,
                       double before, double after, double *y)
{
    const struct synthetic_projection *parts = s->parts[expert];
    struct moed_activation a = s->recipe.activation;
    double *input = scaled(x, s->recipe.width, before), *hidden = project(&parts[UP], input);
    double *gate = s->recipe.gated ? project(&parts[GATE], input) : NULL;

    for (size_t i = 0; i < parts[UP].weights.matrix.rows; i++)
        hidden[i] = gate ? activation_value(a, gate[i]) * (hidden[i] + a.up_offset)
                         : activation_value(a, hidden[i]);

    double *output = project(&parts[DOWN], hidden);
    for (size_t i = 0; i < s->recipe.width; i++)
        y[i] += after * output[i];
    free(output);
    free(gate);
    free(hidden);
    free(input);
}

static double shared_weight(const struct synthetic_layer *s, const float *x)
{
    if (!s->recipe.gates_shared)
        return 1;

    double *input = scaled(x, s->recipe.width, 1), *logit = project(&s->shared_gate, input);
    double weight = 1 / (1 + exp(-*logit));

    free(logit);
    free(input);
    return weight;
}

void synthetic_layer_forward(const struct synthetic_layer *s, const float *x,
                             const int32_t *experts, unsigned top_k, double *y)
{
    double scores[MAX_EXPERTS];
    bool before = s->recipe.weights_scale_input;

    synthetic_layer_score(s, x, scores);
    memset(y, 0, s->recipe.width * sizeof *y);
    for (unsigned k = 0; k < top_k; k++) {
        double weight = scores[experts[k]];
        add_expert(s, (size_t)experts[k], x, before ? weight : 1, before ? 1 : weight, y);
    }
    if (s->recipe.shared_hidden)
        add_expert(s, s->recipe.experts, x, 1, shared_weight(s, x), y);
}
