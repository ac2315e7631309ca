/* workspace.c - the part of moed.h that makes workspaces, and manages their teams. */
#include "experts/api/workspace.h"

#include <stdlib.h>

enum { DEFAULT_BATCH_TOKENS = 512 };

enum status choose_threads(unsigned *threads, struct error *err)
{
    if (*threads > MOED_MAX_THREADS)
        return fail(err, ERR_USAGE, "%u threads pass the limit of %d", *threads, MOED_MAX_THREADS);
    *threads = *threads ? *threads : moed_default_threads();
    return OK;
}

enum status choose_batch_tokens(size_t *tokens, struct error *err)
{
    if (*tokens > MOED_MAX_BATCH_TOKENS)
        return fail(err, ERR_USAGE, "batches of %zu tokens pass the limit of %d", *tokens,
                    MOED_MAX_BATCH_TOKENS);
    *tokens = *tokens ? *tokens : DEFAULT_BATCH_TOKENS;
    return OK;
}

/* Makes a batching's scratch memory large enough for the demands and for the team. */
static enum status grow(struct batching *batching, struct team *team, const struct demands *demands,
                        struct error *err)
{
    struct workspace_options wanted = batching->capacity;

    wanted.team = team;
    wanted.threads = (unsigned)max_size(wanted.threads, team_threads(team));
    if (demands_merge(&wanted.demands, demands) || wanted.threads > batching->capacity.threads) {
        struct workspace *larger;
        TRY(workspace_create(&wanted, &larger, err));
        workspace_destroy(batching->workspace);
        batching->workspace = larger;
        batching->capacity = wanted;
    }
    return OK;
}

enum status make_room(struct moed_workspace *workspace, const struct demands *demands,
                      struct batching **batching, struct error *err)
{
    *batching = team_in_interlude(workspace->team) ? &workspace->interlude : &workspace->main;
    TRY(grow(*batching, workspace->team, demands, err));
    workspace_use((*batching)->workspace, demands);
    return OK;
}

/* Allocates the lists of an empty batching, for batches of so many tokens. */
static enum status open_batching(struct batching *batching, size_t tokens, struct error *err)
{
    batching->capacity.max_tokens = tokens;
    batching->slices = calloc(tokens, sizeof *batching->slices);
    batching->origins = calloc(tokens, sizeof *batching->origins);
    return batching->slices && batching->origins ? OK : fail(err, ERR_MEMORY, "out of memory");
}

/* Frees a batching's memory, and leaves it empty. */
static void close_batching(struct batching *batching)
{
    workspace_destroy(batching->workspace);
    free(batching->slices);
    free(batching->origins);
    *batching = (struct batching){0};
}

/* Checks a new workspace's threads and batch size, with defaults for 0, and allocates its team and
 * lists. If there is a model, it also allocates scratch memory for all the model's layers. */
static enum status fill_workspace(struct moed_workspace *ws, const struct moed_model *model,
                                  unsigned threads, size_t batch_tokens, struct error *err)
{
    TRY(choose_threads(&threads, err));
    TRY(choose_batch_tokens(&batch_tokens, err));
    TRY(open_batching(&ws->main, batch_tokens, err));
    ws->team = team_create(threads);
    if (!ws->team)
        return fail(err, ERR_MEMORY, "out of memory");
    if (!model)
        return OK;
    const struct model *plan = model->model;
    struct demands demands = layer_demands(plan->layers, plan->layer_count, plan->isa);
    return grow(&ws->main, ws->team, &demands, err);
}

int moed_workspace_create(const struct moed_model *model, unsigned threads, size_t batch_tokens,
                          struct moed_workspace **workspace, char *error)
{
    *workspace = calloc(1, sizeof **workspace);
    if (!*workspace)
        return fail(as_error(error), ERR_MEMORY, "out of memory");

    enum status status = fill_workspace(*workspace, model, threads, batch_tokens, as_error(error));
    if (status != OK) {
        moed_workspace_destroy(*workspace);
        *workspace = NULL;
    }
    return status;
}

void moed_workspace_destroy(struct moed_workspace *workspace)
{
    if (!workspace)
        return;
    close_batching(&workspace->main);
    close_batching(&workspace->interlude);
    team_destroy(workspace->team);
    free(workspace);
}

int moed_workspace_set_threads(struct moed_workspace *workspace, unsigned threads, char *error)
{
    TRY(choose_threads(&threads, as_error(error)));
    if (!team_resize(workspace->team, threads))
        return fail(as_error(error), ERR_USAGE,
                    "the number of threads cannot change inside moed_hold_team or an interlude");
    return OK;
}

void moed_hold_team(struct moed_workspace *workspace, moed_callback *body, void *context)
{
    team_hold(workspace->team, body, context);
}

void moed_wake_team(struct moed_workspace *workspace)
{
    team_wake(workspace->team);
}

/* Gives the interlude a batching of its own, for all the layers that the main one is ready for. */
static enum status open_interlude(struct moed_workspace *ws, struct error *err)
{
    TRY(open_batching(&ws->interlude, MOED_INTERLUDE_TOKENS, err));
    return ws->main.workspace ? grow(&ws->interlude, ws->team, &ws->main.capacity.demands, err)
                              : OK;
}

int moed_workspace_set_interlude(struct moed_workspace *workspace, moed_callback *interlude,
                                 void *context, char *error)
{
    if (team_in_interlude(workspace->team))
        return fail(as_error(error), ERR_USAGE, "an interlude cannot be set from inside one");
    close_batching(&workspace->interlude);

    enum status status = interlude ? open_interlude(workspace, as_error(error)) : OK;
    team_set_interlude(workspace->team, status == OK ? interlude : NULL, context);
    return status;
}
