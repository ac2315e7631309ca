/* elevator.h - brings streams into step, so that they share passes over the weights.
 *
 * A stream sends one short request to each layer in turn, and pauses between them for attention.
 * Served first come, first served, streams at different layers never meet. So the elevator serves
 * the rearmost streams first, and holds the others until those have caught up:
 *
 *     layer    0  1  2  3  4  5  6  7
 *              .  a  .  bc .  d  .  .      a runs at layers 1 and 2, while b, c and d are held
 *              .  .  . abc .  d  .  .      a, b and c run together at layers 3 and 4
 *              .  .  .  .  . abcd .  .     from here on, all four share every batch
 *
 * Nobody says which stream a request belongs to, and a proxy or a pool mixes up the connections. So
 * the elevator only counts. The requests that leave a layer in one batch are a *party*, which it
 * expects at the next layer after the usual pause. A request that comes as expected is a *rider*,
 * if that layer's parties usually do come. Only a rider is ever held, and for at most
 * ELEVATOR_MAX_HOLD seconds. All other traffic is served in the order of its arrival.
 *
 * This is only the policy. It has no lock and no clock: the caller passes the time, in seconds.
 */
#pragma once

#include "experts/moed.h"

#define ELEVATOR_MAX_HOLD 0.25

struct elevator;

/* What the elevator knows of a waiting request. */
struct ticket {
    const struct moed_layer_info *layer;
    size_t tokens;
    bool in_time, is_rider;
    double arrived;
};

/* Which riders must wait. If it is all zero, none must. */
struct elevator_plan {
    const struct moed_layer_info *rear; /* the layer of the rearmost riders */
    size_t reach;                       /* the riders up to this many layers ahead wait for those */
    double until; /* 0, or until when the rearmost wait too, for the rest of their party */
};

struct elevator *elevator_create(const struct moed_model_info *model); /* NULL on failure */
void elevator_destroy(struct elevator *elevator);

/* A request's way through the queue is arrive, board (it leaves the queue, to run or to be
 * dropped), and depart (its batch has run). Depart must come before its client can have a reply. */
struct ticket elevator_arrive(struct elevator *elevator, const struct moed_layer_info *layer,
                              size_t tokens, double now);
void elevator_board(struct elevator *elevator, const struct ticket *ticket);
void elevator_depart(struct elevator *elevator, const struct moed_layer_info *layer,
                     size_t requests, size_t tokens, double batch_seconds, double now);

struct elevator_plan elevator_plan(struct elevator *elevator, double now);

/* Whether the plan keeps a waiting request from starting a batch. A held request still joins a
 * batch that another starts at its layer. */
bool elevator_holds(const struct elevator *elevator, const struct elevator_plan *plan,
                    const struct ticket *ticket, double now);

/* The layer to which a stream goes from this one: the next that has been in use lately, and after
 * the last, the first. It is NULL if no other layer is in use. */
const struct moed_layer_info *elevator_next_layer(const struct elevator *elevator,
                                                  const struct moed_layer_info *layer);
