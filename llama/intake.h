/* intake.h - decides which of a model's tensors the plugin takes, and tells the user.
 *
 * llama.cpp offers every tensor before it loads any. Any thread may call these functions.
 */
#pragma once

#include "experts/moed.h"

enum tensor_destination {
    TO_GGML,   /* the tensor keeps its bytes, and ggml's own code multiplies it */
    TO_MEMORY, /* it is packed for moed's kernels */
    TO_DAEMON, /* the daemon at MOED_URL has it, so nothing is kept here */
};

/* The projections of one layer's routed experts that a tensor holds. */
struct expert_role {
    unsigned layer;
    enum moed_projection first;
    unsigned count; /* 2 for gate and up together, 1 for one projection, 0 for any other tensor */
};

/* Reads the role from a name such as "blk.3.ffn_up_exps.weight". */
struct expert_role expert_role_of(const char *name);

/* Where a tensor can go, by its name, type and shape; its data is not read. One that is unwanted or
 * cannot be packed stays with ggml. Routed experts go to the daemon if MOED_URL is set and no other
 * model is using it. The rest go to memory. */
enum tensor_destination intake_destination(const struct moed_tensor *tensor);

/* Whether to take an offered tensor. Besides having a destination, it must fit in memory along with
 * all that has been accepted and is not loaded yet. The verdict is kept for intake_report, and
 * offering a name again counts it once. Offering a tensor named decision.* leaves that model's head
 * to ggml. */
bool intake_accept(const struct moed_tensor *tensor);

/* Notes that a tensor has reached its destination. matrices is NULL if that is the daemon. */
void intake_loaded(const struct moed_tensor *tensor, const struct moed_matrices *matrices);

/* Notes that the model whose experts went to the daemon has been freed, so that the next model's
 * may go there. */
void intake_release_daemon(void);

/* Ends a model's intake, and forgets its offers. Prints one line on what was taken and left, if a
 * tensor was loaded or every wanted tensor was left. If experts went to the daemon, later models'
 * experts are packed here, until intake_release_daemon. */
void intake_report(void);
