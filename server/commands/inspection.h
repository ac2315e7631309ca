/* inspection.h - what `moed inspect` reports for one machine. inspection.c works out the figures,
 * and inspection_text.c and inspection_json.c print them. */
#pragma once

#include "config/options.h"
#include "experts/api/handles.h"

/* Counts of weights: all of them, and those that one token uses. */
struct parameters {
    size_t total, active;
    bool active_unknown; /* the file does not say how many experts a token uses */
};

struct inspection {
    const struct moed_model *stored; /* opened with --weights stored */
    const struct checkpoint *checkpoint;
    struct parameters parameters;
    size_t weight_bytes[MOED_WEIGHTS_COUNT], needed_bytes[MOED_WEIGHTS_COUNT], scratch_bytes;
};

/* Works out the parameter counts, and the memory for every --weights choice. The report borrows
 * the model. */
MUST_CHECK enum status inspection_make(const struct options *options,
                                       const struct moed_model *stored, struct inspection *report,
                                       struct error *err);

/* Prints the report for people to read: the model, its layers, experts, routing, formats and
 * parameter counts, and then the table of memory. */
void inspection_print_text(const struct inspection *report);

/* Prints the report to stdout as one JSON document: the model, its parameter counts, its memory for
 * each --weights choice, and an entry for each layer. */
MUST_CHECK enum status inspection_print_json(const struct inspection *report, struct error *err);

/* Counts a layer's weights: all of them, and those that one token uses, which are top_k routed
 * experts and everything outside the routed experts. */
struct parameters count_parameters(const struct stored_layer *layer);

/* The manual's name for each way of scoring experts. */
extern const char *const score_names[];

/* The manual's name for an expert's activation and gating, such as "swiglu". */
static inline const char *activation_name(const struct stored_expert *e)
{
    return moed_activation_name(e->activation.function, e->gate.matrix.rows != 0);
}

static inline bool has_biases(const struct stored_expert *e)
{
    return e->gate.bias.rows || e->up.bias.rows || e->down.bias.rows;
}

static inline bool has_scales(const struct stored_expert *e)
{
    return e->gate.scale.rows || e->up.scale.rows || e->down.scale.rows;
}
