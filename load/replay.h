/* replay.h - hidden states from a file, to send in place of random tokens.
 *
 * A safetensors file may name each layer's states, as moed-capture does:
 *
 *     layers.N.tokens          [..., d_model]   for layer N
 *     layers.N.router_tokens   the same shape   if that layer's router needs them
 *     token_ids                [...]            if some layer's router needs them
 *
 * Otherwise the states are one array: an npy file's, or a safetensors file's "tokens", or else its
 * only float tensor. "router_tokens" and "token_ids" may be beside it. Leading lengths of 1 aside:
 *
 *     [tokens][d_model]           every layer gets the same states
 *     [layers][tokens][d_model]   each layer gets its own, where the layers are all the model's, or
 *                                 else those under test
 */
#pragma once

#include "load/states.h"

/* Fills started states from the file, for the layers under test. It refuses a file that lacks what
 * a layer needs or fits none of the layouts above, a value that is not finite, and a file larger
 * than a quarter of the usable memory. */
MUST_CHECK enum status replay_read(const char *path, const struct target *target,
                                   struct hidden_states *states, struct error *err);
