/* compatibility.h - whether the ggml that loaded the plugin is the one that it was built for.
 *
 * A plugin uses ggml's private structures, and those change without a new version number.
 */
#pragma once

#include "base/error.h"

/* Fails, saying how to rebuild the plugin, unless the running ggml has the version, the structure
 * layouts and the operation numbers that the plugin was built for. */
MUST_CHECK enum status check_host_ggml(struct error *err);
