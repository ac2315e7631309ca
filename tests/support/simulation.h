/* simulation.h - runs the real batcher on a virtual clock, with simulated clients and no engine.
 *
 * A batch takes as long as Granite 3.1 1B-A400M's do in q8 on two cores: 0.3 ms for a token, 1 ms
 * for 16 and 2.3 ms for 64. Or it takes as long as Qwen3-30B-A3B's in q4: 0.3, 3 and 6.3 ms.
 * Nothing depends on real time, so every run gives the same figures.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* Alike clients. Each sends its next request when it has had a reply, and has paused. */
struct clients {
    size_t count, tokens;
    size_t first_layer, layer_count; /* that they use; they begin at random ones */
    double pause, jitter;            /* a pause is `pause`, plus up to `jitter` at random */
    double last_pause;               /* added after their last layer, as for a model's head */
    bool at_random;                  /* each request goes to a random layer, not to the next */
    size_t calls;                    /* made one after another to each layer; 0 means 1 */
    double begins, ends;             /* in seconds from the start; an end of 0 means never */

    /* Results. The first quarter of the run counts only towards longest_wait. */
    double rate; /* requests a second, of them all */
    double mean_wait, longest_wait;
};

struct simulation {
    size_t layers;
    double seconds;
    bool in_order_of_arrival; /* hides the requests from the elevator, for comparison */
    struct clients clients[2];
    enum simulated_model { GRANITE, QWEN3 } model;

    double computing; /* result: the sum of the batches' seconds, as a share of all the time */
};

/* Fills in the results. */
void simulate(struct simulation *simulation);

/* The requests a second that the first clients would get if all were in every batch. */
double rate_in_step(const struct simulation *simulation);
