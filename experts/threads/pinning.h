/* pinning.h - keeps a team's threads at their seats, as far as that is polite.
 *
 * The kernel now and then puts two busy threads on one core, or moves a thread away from its
 * weights. Pinning prevents both. But every process chooses the same seats, so small teams that
 * were pinned to cores would all crowd onto the first few. A thread is therefore held to its core
 * only if its team takes most of the cores. Otherwise it may roam among the CPUs of its seat's
 * cache, or of its seat's node, or of the whole machine. It is a cache if the team has a thread for
 * every cache, and else a node if it has one for every node.
 *
 * A failure to pin only costs speed, so none is reported.
 */
#pragma once

#include "experts/threads/topology.h"

/* The scope within which each thread of such a team is held. Of two scopes that come to the same
 * CPUs, such as a node and its only cache, it is the wider. */
enum cpu_scope pinning_scope(unsigned threads);

/* Whether the user has set OMP_PROC_BIND or OMP_PLACES, which then decides instead. */
bool pinning_is_openmps(void);

/* Pins the calling thread's OpenMP team of this size. */
void pin_team(unsigned threads);

/* Lets the calling thread run on all the CPUs that the process may use. */
void unpin_thread(void);
