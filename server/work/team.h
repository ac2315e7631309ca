/* team.h - which CPUs the compute threads, and the others, run on. Call from the main thread. */
#pragma once

/* Lets the main thread run on all of OpenMP's CPUs, until team_bind. With OMP_PROC_BIND set, the
 * main thread starts bound to one CPU, and every thread that it made would inherit that CPU. */
void team_unbind(void);

/* Binds the OpenMP team to CPUs as OMP_PROC_BIND says. If that is unset and the team has a thread
 * for every CPU, each thread is bound to a CPU of its own. Otherwise the kernel would now and then
 * put two threads on one CPU, and a barrier would then take a whole time slice. */
void team_bind(unsigned threads);
