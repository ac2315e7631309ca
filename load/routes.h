/* routes.h - the routing that requests to /experts name.
 *
 * A client of /experts runs the routers itself. moed-load has none, so it asks the daemon before
 * the test, and routing then costs the daemon nothing during it.
 */
#pragma once

#include "load/traffic.h"

/* If traffic_needs_routes, has the daemon route every token of traffic->states in every layer, and
 * keeps the experts and their weights in the states. */
MUST_CHECK enum status routes_fetch(struct traffic *traffic, struct error *err);
