/* team.h - which CPUs the compute threads, and the others, run on. Call from the main thread. */
#pragma once

/* With OMP_PROC_BIND set, the main thread starts on one CPU, and so would every thread that it
 * makes. This gives it all of OpenMP's CPUs again, until team_bind. */
void team_unbind(void);

/* Binds the team as OMP_PROC_BIND says. Without that, a team with a thread for every CPU gets one
 * CPU each: the kernel would now and then put two on the same, and a barrier would then cost one
 * of them its whole time slice. */
void team_bind(unsigned threads);
