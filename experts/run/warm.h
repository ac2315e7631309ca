/* warm.h - reads experts' weights into the caches before a batch needs them. */
#pragma once

#include "experts/run/layer.h"

/* Does the work of moed_warm, on valid experts. */
void warm_experts(const struct layer *layer, struct team *team, const int32_t *experts,
                  size_t count, moed_stop *stop, void *context);
