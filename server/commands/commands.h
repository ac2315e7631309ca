/* commands.h - what `moed COMMAND` runs. Each is one file here, and one row in main.c. */
#pragma once

#include "config/options.h"

/* Opens the port, loads the model, and answers HTTP calls until a stop signal comes. Then lets the
 * active calls finish, and frees everything. */
MUST_CHECK enum status serve(const struct options *options, struct error *err);
/* Prints what the model would serve and in how much memory, without loading its weights. With
 * --nodes, --node-gb, --hosts or --haproxy, it prints a plan for several machines instead. */
MUST_CHECK enum status inspect(const struct options *options, struct error *err);
/* Loads the model, times its layers at each batch size of --tokens and each count of --threads, and
 * prints the times beside this machine's limits. */
MUST_CHECK enum status bench(const struct options *options, struct error *err);
