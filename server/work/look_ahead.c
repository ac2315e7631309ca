#include "server/work/look_ahead.h"

#include <stdlib.h>
#include <string.h>

#include "base/compiler.h"
#include "server/work/trial.h"

enum {
    MAX_TOKENS = 8,   /* more would choose too many experts for any cache */
    PROBE_PAUSES = 8, /* a layer that is not warmed still gets a guess in one pause of this many */
    UNKNOWN_CACHE_BYTES = 8 << 20,
};

/* A layer is warmed only while this share of its guesses come true. */
static const double min_hit_rate = 0.45;

/* A request that comes later than this after a guess is taken for the start of another stream. */
static const double max_pause = 0.1;

/* What is known of the steps to one layer. */
struct layer_steps {
    double hit_rate;      /* a running mean, which starts at 1 */
    double usual_seconds; /* from the end of the layer before to the end of this; a running mean */
    unsigned pauses;      /* so far */

    /* The step that is under way. */
    bool in_trial, warmed;
    double began, pause; /* pause is 0 until its first request has come */
    size_t guess_count;
    bool *is_guessed; /* [the layer's experts] */
};

/* The tokens of the last small batch. */
struct saved_input {
    const struct moed_layer_info *layer; /* NULL if there are none */
    size_t tokens;
    bool uses_shared, has_token_ids, has_router_x;
    float *x, *router_x; /* [MAX_TOKENS][d_model] */
    int32_t token_ids[MAX_TOKENS];
};

struct look_ahead {
    const struct moed_model_info *model;
    struct moed_workspace *workspace;
    struct stats *stats;
    double cache_weights; /* how many weights of one projection may be warmed at once */
    struct payoff_trial trial;

    struct saved_input input;
    const struct moed_layer_info *next_layer; /* NULL unless the last batch ended input.layer */
    double ended;

    /* Scratch, with room for the largest layer. */
    int32_t *choices; /* [MAX_TOKENS][experts] */
    float *weights;   /* the same */
    int32_t *list;    /* [experts + 1] */
    bool *is_listed;  /* [experts] */

    struct layer_steps steps[]; /* one for each layer */
};

/* The weights in one projection of a routed expert, and of the shared expert. */
static double routed_weights(const struct moed_layer_info *layer)
{
    return (double)(layer->d_hidden * layer->expert_d_model);
}

static double shared_weights(const struct moed_layer_info *layer)
{
    return (double)(layer->shared_d_hidden * layer->d_model);
}

/* Allocates all that the struct points to, and returns whether it could. */
static bool allocate(struct look_ahead *ahead)
{
    size_t experts = 1, width = 1;

    for (size_t i = 0; i < ahead->model->layer_count; i++) {
        const struct moed_layer_info *layer = &ahead->model->layers[i];
        experts = max_size(experts, layer->experts);
        width = max_size(width, layer->d_model);
        ahead->steps[i].hit_rate = 1;
        ahead->steps[i].is_guessed = calloc(layer->experts, sizeof(bool));
        if (!ahead->steps[i].is_guessed)
            return false;
    }
    ahead->input.x = calloc(MAX_TOKENS * width, sizeof(float));
    ahead->input.router_x = calloc(MAX_TOKENS * width, sizeof(float));
    ahead->choices = calloc(MAX_TOKENS * experts, sizeof(int32_t));
    ahead->weights = calloc(MAX_TOKENS * experts, sizeof(float));
    ahead->list = calloc(experts + 1, sizeof(int32_t));
    ahead->is_listed = calloc(experts, sizeof(bool));
    return ahead->input.x && ahead->input.router_x && ahead->choices && ahead->weights &&
           ahead->list && ahead->is_listed;
}

struct look_ahead *look_ahead_create(const struct moed_model_info *model, size_t cache_bytes,
                                     struct moed_workspace *workspace, struct stats *stats)
{
    struct look_ahead *ahead = calloc(1, sizeof *ahead + model->layer_count * sizeof *ahead->steps);
    double weights = 0;

    if (!ahead)
        return NULL;
    for (const struct moed_layer_info *l = model->layers; l < model->layers + model->layer_count;
         l++)
        weights += l->experts * routed_weights(l) + shared_weights(l);

    /* A quarter of the cache is left for everything else. */
    double usable_bytes = 0.75 * (double)(cache_bytes ? cache_bytes : UNKNOWN_CACHE_BYTES);
    ahead->cache_weights = weights * usable_bytes / (double)model->weight_bytes;
    ahead->model = model;
    ahead->workspace = workspace;
    ahead->stats = stats;
    if (allocate(ahead))
        return ahead;
    look_ahead_destroy(ahead);
    return NULL;
}

void look_ahead_destroy(struct look_ahead *ahead)
{
    if (!ahead)
        return;
    for (size_t i = 0; i < ahead->model->layer_count; i++)
        free(ahead->steps[i].is_guessed);
    free(ahead->input.x);
    free(ahead->input.router_x);
    free(ahead->choices);
    free(ahead->weights);
    free(ahead->list);
    free(ahead->is_listed);
    free(ahead);
}

static struct layer_steps *steps_to(struct look_ahead *ahead, const struct moed_layer_info *layer)
{
    return &ahead->steps[layer - ahead->model->layers];
}

/* Watching the batches ------------------------------------------------------------------------- */

static bool is_down_projection(const struct moed_span *span)
{
    return span->operation == MOED_PROJECT && span->projection == MOED_DOWN;
}

/* Whether a span is a stream's last call to its layer. A client may ask for the routing first, or
 * for the three projections one by one. */
static bool ends_layer(const struct moed_span *span)
{
    return span->operation == MOED_FORWARD || span->operation == MOED_EXPERTS ||
           is_down_projection(span);
}

/* Adds a span's tokens to the input. Returns false if they do not fit, or are in a latent space. */
static bool copy_tokens(struct saved_input *input, const struct moed_span *span)
{
    const struct moed_layer_info *layer = input->layer;
    size_t offset = input->tokens * layer->d_model;
    size_t bytes = span->tokens * layer->d_model * sizeof(float);

    if (input->tokens + span->tokens > MAX_TOKENS ||
        (span->operation > MOED_ROUTE && layer->expert_d_model != layer->d_model))
        return false;
    memcpy(input->x + offset, span->x, bytes);
    if (span->router_x)
        memcpy(input->router_x + offset, span->router_x, bytes);
    if (span->token_ids)
        memcpy(input->token_ids + input->tokens, span->token_ids, span->tokens * sizeof(int32_t));
    input->uses_shared |= span->operation == MOED_FORWARD;
    input->has_router_x &= span->router_x != NULL;
    input->has_token_ids &= span->token_ids != NULL;
    input->tokens += span->tokens;
    return true;
}

void look_ahead_before(struct look_ahead *ahead, const struct layer_batch *batch, double now)
{
    struct layer_steps *to = steps_to(ahead, batch->layer);
    struct saved_input *input = &ahead->input;

    if (to->pause == 0)
        to->pause = now - to->began;
    if (is_down_projection(batch->spans)) /* the layer's input came with its other projections */
        return;

    input->layer = batch->layer;
    input->tokens = 0;
    input->uses_shared = false;
    input->has_router_x = input->has_token_ids = true;
    for (size_t i = 0; input->layer && i < batch->count; i++)
        if (is_down_projection(&batch->spans[i]) || !copy_tokens(input, &batch->spans[i]))
            input->layer = NULL;
}

/* Counts the guessed experts that a batch used. */
static void score_guess(struct look_ahead *ahead, struct layer_steps *to,
                        const struct layer_batch *batch)
{
    size_t hits = 0;

    for (const struct moed_span *span = batch->spans; span < batch->spans + batch->count; span++)
        for (size_t i = 0; i < span->tokens * span->top_k; i++) {
            hits += to->is_guessed[span->experts[i]];
            to->is_guessed[span->experts[i]] = false;
        }
    to->hit_rate += ((double)hits / (double)to->guess_count - to->hit_rate) / 3;
    ahead->stats->look_ahead.guesses += to->guess_count;
    ahead->stats->look_ahead.hits += hits;
}

/* Counts a step that took so long in the trial. Steps to different layers take different times, so
 * each is measured against the usual for its layer. */
static void time_step(struct look_ahead *ahead, struct layer_steps *to, double seconds)
{
    if (to->usual_seconds == 0)
        to->usual_seconds = seconds;
    trial_count(&ahead->trial, to->warmed, to->pause, seconds / to->usual_seconds);
    to->usual_seconds += (seconds - to->usual_seconds) / 4;
}

void look_ahead_after(struct look_ahead *ahead, const struct layer_batch *batch, double now)
{
    struct layer_steps *to = steps_to(ahead, batch->layer);

    ahead->next_layer = NULL;
    if (!ends_layer(batch->spans))
        return;
    if (!batch->is_long && to->pause > 0 && to->pause < max_pause) {
        if (to->guess_count > 0)
            score_guess(ahead, to, batch);
        if (to->in_trial)
            time_step(ahead, to, now - to->began);
    }
    to->guess_count = 0;
    to->in_trial = false;

    if (!batch->is_long && ahead->input.layer == batch->layer)
        ahead->next_layer = batch->next_layer;
    ahead->ended = now;
}

/* Using the pause ------------------------------------------------------------------------------ */

/* Whether a layer has a router that can take the input, and an expert that fits the cache. */
static bool can_guess(const struct look_ahead *ahead, const struct moed_layer_info *layer)
{
    const struct saved_input *input = &ahead->input;

    return !layer->experts_only && layer->d_model == input->layer->d_model &&
           (input->has_router_x || !layer->needs_router_x) &&
           (input->has_token_ids || !layer->vocab_size) &&
           routed_weights(layer) <= ahead->cache_weights;
}

/* Routes the input at a layer, into ahead->choices, and marks the chosen experts as the layer's
 * guess. Returns false if the tokens cannot be routed. */
static bool guess(struct look_ahead *ahead, const struct moed_layer_info *layer)
{
    const struct saved_input *input = &ahead->input;
    struct layer_steps *to = steps_to(ahead, layer);
    struct moed_span span = {
        .operation = MOED_ROUTE,
        .tokens = input->tokens,
        .x = input->x,
        .experts = ahead->choices,
        .weights = ahead->weights,
        .token_ids = layer->vocab_size ? input->token_ids : NULL,
        .router_x = layer->needs_router_x ? input->router_x : NULL,
    };
    struct error err;

    if (moed_run(ahead->workspace, layer->handle, &span, 1, err.message) != MOED_OK)
        return false;
    memset(to->is_guessed, false, layer->experts);
    for (size_t i = 0; i < span.tokens * layer->top_k; i++) {
        to->guess_count += !to->is_guessed[span.experts[i]];
        to->is_guessed[span.experts[i]] = true;
    }
    return true;
}

/* Fills ahead->list with as many experts as fit the cache, the likeliest first: the shared expert,
 * then each token's first choice, then each one's second, and so on. Returns their number. */
static size_t list_experts(struct look_ahead *ahead, const struct moed_layer_info *layer)
{
    const size_t tokens = ahead->input.tokens, ranks = layer->top_k;
    double room = ahead->cache_weights;
    size_t count = 0;

    if (ahead->input.uses_shared && layer->shared_d_hidden && shared_weights(layer) <= room) {
        ahead->list[count++] = (int32_t)layer->experts;
        room -= shared_weights(layer);
    }
    memset(ahead->is_listed, false, layer->experts);
    for (size_t i = 0; i < ranks * tokens && routed_weights(layer) <= room; i++) {
        int32_t expert = ahead->choices[i % tokens * ranks + i / tokens];
        if (!ahead->is_listed[expert]) {
            ahead->is_listed[expert] = true;
            ahead->list[count++] = expert;
            room -= routed_weights(layer);
        }
    }
    return count;
}

void look_ahead_use_pause(struct look_ahead *ahead, moed_stop *stop, void *context)
{
    const struct moed_layer_info *layer = ahead->next_layer;
    struct error err;

    ahead->next_layer = NULL;
    if (!layer || !can_guess(ahead, layer))
        return;

    struct layer_steps *to = steps_to(ahead, layer);
    to->began = ahead->ended;
    to->pause = 0;
    to->guess_count = 0;
    to->in_trial = to->hit_rate >= min_hit_rate;
    to->warmed = to->in_trial && trial_choose(&ahead->trial);

    bool probes = !to->in_trial && ++to->pauses % PROBE_PAUSES == 0;
    bool guessed = (to->warmed || probes) && !stop(context) && guess(ahead, layer);
    if (to->warmed && guessed &&
        moed_warm(ahead->workspace, layer->handle, ahead->list, list_experts(ahead, layer), stop,
                  context, err.message) == MOED_OK)
        ahead->stats->look_ahead.warmed_layers++;
}
