/* commands.h - what `moed COMMAND` runs. Each is one file here, and one row in main.c. */
#pragma once

#include "config/options.h"

MUST_CHECK enum status serve(const struct options *options, struct error *err);
MUST_CHECK enum status inspect(const struct options *options, struct error *err);
MUST_CHECK enum status bench(const struct options *options, struct error *err);
