/* workspace.h - what stands behind struct moed_workspace. */
#pragma once

#include "experts/api/handles.h"

/* Scratch memory, and the batch that is being put together for it. */
struct batching {
    struct workspace *workspace;       /* NULL until there is a layer to size it for */
    struct workspace_options capacity; /* what that workspace was made for */

    /* Each array has room for capacity.max_tokens. */
    struct moed_span *slices;
    struct origin {
        struct moed_span *span;
        size_t first_token;
    } * origins;
    size_t slice_count;
    struct batch_limit room;
};

struct moed_workspace {
    struct team *team;
    struct batching main,
        interlude; /* the second is for calls in the middle of the first's batch */
};

/* Finds the batching that a call should use, and readies its scratch memory for a layer's demands
 * and the current number of threads. If the memory is too small for either, one that covers both
 * the old needs and the new replaces it, so it never shrinks. A failure keeps the old memory. */
MUST_CHECK enum status make_room(struct moed_workspace *workspace, const struct demands *demands,
                                 struct batching **batching, struct error *err);
