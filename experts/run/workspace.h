/* workspace.h - the inside of struct workspace, for the files that run a layer. */
#pragma once

#include <string.h>

#include "experts/kernels/kernel.h"
#include "experts/run/layer.h"
#include "experts/run/schedule.h"
#include "router/plan.h"

/* The router takes a batch at most this many tokens at a time. */
enum { ROUTER_TOKENS = 24 };

/* A batch of up to this many tokens ends too soon to pause for an interlude, as moed.h says. */
enum { UNPAUSED_TOKENS = 8 };

/* The cost of encoding one step of a token, in the unit of schedule.h. */
enum { ENCODE_COST = 4 };

/* A token of the batch: its span, its index in that span, and its first pair in the workspace. */
struct place {
    struct moed_span *span;
    uint32_t index, first_pair;
};

/* Records in a span that one of its tokens, or its result, is not finite. The span keeps the
 * lowest such index, and any thread may call this. */
static inline void note_overflow(struct moed_span *span, size_t index)
{
#pragma omp critical(overflow)
    span->overflow = min_size(span->overflow, index);
}

/* One thread's own memory. */
struct scratch {
    _Alignas(CACHE_LINE) uint8_t *gathered; /* [step][token] blocks */
    const struct pair *gathered_pairs;      /* what gathered now holds, if not NULL */
    enum operand gathered_operand;
    const int32_t *gathered_order; /* NULL, unless they are in a reordered matrix's order */
    size_t gathered_batch;
    const uint8_t *prefetched; /* the weights that the thread's last task of down named as next */
    float *gate, *up;          /* each [TASK_PANELS][BUNDLE_TOKENS][PANEL_ROWS] */
};

/* What block.c keeps between the stages of a layer with latent projections. */
struct latent_buffers {
    struct moed_span *spans; /* [token]: the batch's spans, rewritten for one stage */
    float *tokens, *routed; /* [token][d_model]: x and then the shared expert's sum; latent_out's */
    float *latent;          /* [token][the latent width] */
    int32_t *experts;       /* [token], and weights likewise: the shared expert's trivial routing */
    float *weights;
};

struct workspace {
    const struct isa *isa;
    struct team *team;
    size_t batches; /* run so far, so that a thread can tell that what it gathered is out of date */
    struct batch_limit limit;
    size_t bytes, hidden_bytes;     /* of the whole workspace, and of its hidden array */
    size_t operands, routed_hidden; /* as in the running layer's demands */

    struct place *places;           /* [token] */
    struct pair *in_order;          /* [token]: pairs that name each token once, for the router */
    uint8_t *inputs[OPERAND_COUNT]; /* [token][step] blocks, of those in use but f32 */
    float *logits;                  /* [token][experts, padded] */
    float *shared_logits;           /* [token][PANEL_ROWS], of which the first counts */
    atomic_uint *units_left;        /* [run of tokens]; see prepare.c */
    struct pair *pairs;             /* by token and then by expert, with the shared expert's */
    struct plan plan;
    size_t *hidden_offsets;   /* [bundle] */
    uint8_t *hidden;          /* for each bundle, [step][token] blocks */
    float *expert_outputs;    /* [pair][d_model, padded]; see workspace_may_spread */
    float *totals;            /* for each merge task, [token][its columns] */
    struct schedule schedule; /* of the phase that is running */
    struct scratch *scratch;  /* [thread] */
    struct latent_buffers latent;
};

/* Whether there is room to keep each pair's output until it is merged. merge.c wants that only with
 * fewer than 4 panels of output columns for each thread: from 17 threads, at a width of 2,048. */
static inline bool workspace_may_spread(size_t threads, size_t d_model)
{
    return divide_up(d_model, PANEL_ROWS) < 4 * threads;
}

/* Whether a batch of so many tokens should pause for the team's interlude. */
static inline bool workspace_pauses(const struct workspace *ws, size_t tokens)
{
    return tokens > UNPAUSED_TOKENS && team_has_interlude(ws->team) && !team_in_interlude(ws->team);
}

/* The floats of one of the batch's tokens, where its caller has them. */
static inline const float *token_values(const struct workspace *ws, size_t token, size_t d_model)
{
    return ws->places[token].span->x + ws->places[token].index * d_model;
}

/* The type in which a projection's kernel takes its inputs. */
static inline enum operand operand_of(const struct isa *isa, const struct projection *projection)
{
    return isa_kernel(isa, projection->matrix.format)->operand;
}

/* The operand in which an expert's hidden values are kept: that of its down matrix, or f32 if down
 * is reordered, since they cannot be encoded until they are in its order. */
static inline enum operand hidden_operand(const struct isa *isa, const struct expert *expert)
{
    return expert->down.reordered ? OPERAND_F32 : operand_of(isa, &expert->down);
}

/* The bytes of one token's hidden values, once they are encoded for the expert's down matrix. */
static inline size_t hidden_bytes(const struct isa *isa, const struct expert *expert)
{
    return matrix_steps(&expert->down.matrix) * operand_bytes(hidden_operand(isa, expert));
}

/* Encodes any number of values as whole blocks. The last block is filled up with zeros. */
static inline void encode_padded(const struct isa *isa, enum operand operand, const float *values,
                                 size_t count, uint8_t *blocks)
{
    size_t whole = count / STEP;

    isa->ops->encode(operand, values, whole, blocks);
    if (count % STEP) {
        float tail[STEP] = {0};
        memcpy(tail, values + whole * STEP, count % STEP * sizeof *values);
        isa->ops->encode(operand, tail, 1, blocks + whole * operand_bytes(operand));
    }
}

/* Copies one token's results for a task into its output row, which is `values` floats long. The
 * results are laid out as [panel][tokens][PANEL_ROWS], and sums points to this token's in the first
 * panel. Returns whether all are finite. */
static inline bool write_panels(const struct isa *isa, float *output, size_t values,
                                struct task task, const float *sums, size_t tokens)
{
    size_t first = (size_t)task.first_panel * PANEL_ROWS;

    return isa->ops->copy_finite(output + first, sums,
                                 min_size((size_t)task.panels * PANEL_ROWS, values - first),
                                 tokens * PANEL_ROWS);
}
