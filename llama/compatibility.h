/* compatibility.h - whether the ggml that loaded the plugin is the one that it was built for.
 *
 * A plugin uses ggml's private structures, and those change without a new version number.
 */
#pragma once

#include "base/error.h"

MUST_CHECK enum status check_host_ggml(struct error *err);
