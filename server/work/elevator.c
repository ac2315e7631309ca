#include "server/work/elevator.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/compiler.h"

/* A lap is as many batches as there are layers. */
enum {
    MAX_PARTIES = 256,
    IN_USE_LAPS = 8,   /* a layer is in use for this long after a batch */
    CROWDED_LAPS = 2,  /* requests ride only this long after two of them last overlapped */
    REVIEW_LAPS = 8,   /* between reviews of the strays */
    LONG_ABSENCES = 3, /* in a row, that show a cluster */
    MIN_REST_LAPS = 2, /* while the elevator rests, nobody rides */
    MAX_REST_LAPS = 512,
};

static const double first_trust = 0.5, min_trust = 0.65;
static const double forget_seconds = 1; /* a party that has not come by then never will */

/* Computing this many pairs of a token and an expert takes about as long as reading one expert. */
static const double pairs_per_read = 16;

/* A layer, as the elevator sees it. */
struct stop {
    size_t riders, tokens; /* that wait here */
    size_t expected;       /* set by take_stock: the requests that are on their way here */
    double pause;          /* the seconds until a party's first request arrives; 0 if unknown */
    double trust;          /* the share of recent parties' requests that did come */
    uint64_t last_batch;   /* the value of elevator.batches after the last batch here */
};

/* A batch keeps the CPUs from the HTTP threads, and from clients on the same machine. So a party is
 * only late, and not yet lost, until this many batches have ended since it was due. */
enum { GRACE_BATCHES = 2 };

enum party_state { ON_ITS_WAY, LATE, LOST };

struct party {
    struct stop *stop; /* where it is expected */
    size_t size, tokens;
    size_t missing, came; /* of its size; some may have gone to other layers */
    double left, due;     /* due moves on with each request that comes in time */
    bool trusted;         /* whether its requests will be riders, if they come in time */
    bool is_punctual;     /* most came in time at the last layer; nobody waits for a slow stream */
    enum party_state state;
    uint64_t late_since; /* in batches */
};

struct elevator {
    const struct moed_layer_info *layers;
    size_t layer_count;

    double read_seconds; /* to read one hidden unit of one expert, as batches have measured it */
    size_t layers_in_use;
    size_t waiting, boarded, boarded_in_time;
    uint64_t batches;
    uint64_t crowded_until, resting_until; /* in batches */

    /* For review_strays. */
    const struct stop *idling_for; /* NULL, or the rear, if the last plan was to wait there */
    size_t awaited, strays;        /* the arrivals meanwhile: at the rear, and elsewhere */
    uint64_t rest_laps;            /* the length of the last rest; 0 once a review goes well */
    size_t rest_clients;           /* the clients that there were when it began */

    /* For review_absence. */
    const struct moed_layer_info *last_layer;
    double last_departure;
    double lap_gain;        /* the seconds that being in step has saved in this lap */
    unsigned long_absences; /* in a row */

    size_t party_count;
    struct party parties[MAX_PARTIES]; /* the oldest first */
    struct stop stops[];               /* one for each layer */
};

struct elevator *elevator_create(const struct moed_model_info *model)
{
    struct elevator *e = calloc(1, sizeof *e + model->layer_count * sizeof *e->stops);

    if (!e)
        return NULL;
    e->layers = model->layers;
    e->layer_count = model->layer_count;
    for (size_t i = 0; i < e->layer_count; i++)
        e->stops[i].trust = first_trust;
    return e;
}

void elevator_destroy(struct elevator *e)
{
    free(e);
}

static struct stop *stop_of(struct elevator *e, const struct moed_layer_info *layer)
{
    return &e->stops[layer - e->layers];
}

static const struct moed_layer_info *layer_of(const struct elevator *e, const struct stop *stop)
{
    return &e->layers[stop - e->stops];
}

static bool is_in_use(const struct elevator *e, const struct stop *stop)
{
    return e->batches - stop->last_batch <= IN_USE_LAPS * e->layer_count;
}

/* The stop so many layers ahead of another. After the last layer comes the first. */
static const struct stop *stop_ahead(const struct elevator *e, const struct moed_layer_info *layer,
                                     size_t ahead)
{
    return &e->stops[((size_t)(layer - e->layers) + ahead) % e->layer_count];
}

const struct moed_layer_info *elevator_next_layer(const struct elevator *e,
                                                  const struct moed_layer_info *layer)
{
    for (size_t ahead = 1; ahead < e->layer_count; ahead++)
        if (is_in_use(e, stop_ahead(e, layer, ahead)))
            return layer_of(e, stop_ahead(e, layer, ahead));
    return NULL;
}

/* What a batch costs --------------------------------------------------------------------------- */

/* The cost of a batch, in hidden units read, if its tokens choose their experts at random. */
static double batch_cost(const struct moed_layer_info *layer, double tokens)
{
    double unused = pow(1 - (double)layer->top_k / layer->experts, tokens);
    double routed = layer->experts * (1 - unused) + tokens * layer->top_k / pairs_per_read;
    double shared = 1 + tokens / pairs_per_read;

    return routed * (double)layer->d_hidden + shared * (double)layer->shared_d_hidden;
}

/* The seconds that some requests take, if each has a batch to itself. */
static double seconds_apart(const struct elevator *e, const struct stop *stop, size_t requests,
                            size_t tokens)
{
    return e->read_seconds * (double)requests *
           batch_cost(layer_of(e, stop), (double)tokens / (double)requests);
}

/* The seconds that one batch for all these requests would save. Left alone they would batch too, in
 * about one batch for every two layers in use. And they would overlap their replies with the team's
 * work, while in step the team idles through the replies. Each of those counts as reading 0.7 of an
 * expert, not as a fixed time, since a machine that reads faster also has more HTTP threads. */
static double saving(const struct elevator *e, const struct stop *stop, size_t requests,
                     size_t tokens)
{
    const size_t batches = min_size(requests, max_size(e->layers_in_use / 2, 1));
    const double reply_seconds = 0.7 * e->read_seconds * (double)layer_of(e, stop)->d_hidden;

    return seconds_apart(e, stop, batches, tokens) - seconds_apart(e, stop, 1, tokens) -
           (double)(requests - 1) * reply_seconds;
}

/* Moves an estimate towards a sample: quickly down and slowly up, since a busy machine makes some
 * samples far too long, and none too short. An estimate of 0 takes the sample as it is. */
static void estimate(double *value, double sample)
{
    if (*value == 0)
        *value = sample;
    else if (sample < *value)
        *value += (sample - *value) / 2;
    else
        *value += (fmin(sample, 3 * *value) - *value) / 8;
}

/* Parties -------------------------------------------------------------------------------------- */

/* Gives a party's missing requests as long, from a given time, as they would take to run apart. */
static void set_due(const struct elevator *e, struct party *party, double from)
{
    double apart = seconds_apart(e, party->stop, party->size, party->tokens);

    party->due = fmax(from, party->left + party->stop->pause) +
                 apart * (double)party->missing / (double)party->size;
}

/* Counts a party towards its stop's trust, once. */
static void judge(struct party *party)
{
    if (party->state != LOST)
        party->stop->trust += ((double)party->came / (double)party->size - party->stop->trust) / 8;
    party->state = LOST;
}

static void remove_party(struct elevator *e, struct party *party)
{
    judge(party);
    memmove(party, party + 1, (size_t)(e->parties + --e->party_count - party) * sizeof *party);
}

/* Marks parties as late or lost, and forgets those that left long ago. */
static void expire_parties(struct elevator *e, double now)
{
    while (e->party_count > 0 && now - e->parties[0].left > forget_seconds)
        remove_party(e, &e->parties[0]);
    for (struct party *party = e->parties; party < e->parties + e->party_count; party++) {
        if (party->state == ON_ITS_WAY && now > party->due) {
            party->state = LATE;
            party->late_since = e->batches;
        } else if (party->state == LATE && e->batches - party->late_since >= GRACE_BATCHES) {
            judge(party);
        }
    }
}

/* The party that a request at this stop most likely belongs to, or NULL if there is no party.
 *
 * That is the oldest that is on its way here, or else the oldest that was due here. Failing
 * both, the request's client has gone somewhere unexpected, and the oldest party of all loses a
 * member, unless it is still on its way. Otherwise, with random traffic on a few layers, every
 * party would in time be "completed" by strangers, and win trust. */
static struct party *party_of(struct elevator *e, const struct stop *stop)
{
    struct party *found = e->party_count > 0 ? e->parties : NULL;

    for (struct party *party = e->parties; party < e->parties + e->party_count; party++) {
        if (party->stop == stop && party->state == ON_ITS_WAY)
            return party;
        if (party->stop == stop && found->stop != stop)
            found = party;
    }
    return found && found->stop != stop && found->state == ON_ITS_WAY ? NULL : found;
}

/* Counts an arrival against its party, and learns the pause from it. Sets the ticket's in_time, and
 * is_rider if the party is trusted as well. */
static void welcome(struct elevator *e, struct stop *stop, struct ticket *ticket)
{
    struct party *party = party_of(e, stop);

    if (!party)
        return;
    ticket->in_time = party->stop == stop && party->state == ON_ITS_WAY;
    ticket->is_rider = ticket->in_time && party->trusted;

    if (party->stop == stop && party->missing == party->size)
        estimate(&stop->pause, ticket->arrived - party->left);
    party->came += party->stop == stop;
    if (--party->missing == 0)
        remove_party(e, party);
    else if (ticket->in_time)
        set_due(e, party, ticket->arrived);
}

/* Resting: the two kinds of traffic that come as expected, and yet lose by being held ---------- */

/* The requests that are here, and those that are expected. */
static size_t count_clients(const struct elevator *e)
{
    size_t clients = e->waiting + e->boarded;

    for (const struct party *party = e->parties; party < e->parties + e->party_count; party++)
        clients += party->missing;
    return clients;
}

/* Starts a rest twice as long as the last, within least_laps and MAX_REST_LAPS. */
static void rest(struct elevator *e, uint64_t least_laps)
{
    e->rest_laps = min_size(max_size(2 * e->rest_laps, least_laps), MAX_REST_LAPS);
    e->resting_until = e->batches + e->rest_laps * e->layer_count;
    e->rest_clients = count_clients(e);
}

/* A rest is a verdict on one load. It ends if the clients grow by half, or fall to a half. */
static void review_load(struct elevator *e)
{
    size_t clients = count_clients(e);

    if (2 * clients > 3 * e->rest_clients || 2 * clients < e->rest_clients)
        e->resting_until = e->rest_laps = e->long_absences = 0;
}

/* Streams are in step after a lap, and then arrive only at the rear. If requests keep arriving
 * elsewhere, they are no streams, but dense random traffic on a few layers. Each bad review in a
 * row doubles the rest, so a mistaken one costs little. */
static void review_strays(struct elevator *e)
{
    if (e->strays > e->awaited / 3)
        rest(e, MIN_REST_LAPS);
    else if (e->awaited > 8 * e->strays && e->batches >= e->resting_until)
        e->rest_laps = 0;
    e->awaited = e->strays = 0;
}

/* Call this when a lap begins with nothing else to do. If streams in step keep staying away for
 * longer than being in step saves in a lap, the other layers are on other machines of a cluster.
 * Spread out, those streams would keep all the machines busy at once. */
static void review_absence(struct elevator *e, double now)
{
    bool is_long = now - e->last_departure > e->lap_gain;

    e->long_absences = is_long && e->batches < e->crowded_until ? e->long_absences + 1 : 0;
    e->lap_gain = 0;
    if (e->long_absences >= LONG_ABSENCES)
        rest(e, MAX_REST_LAPS);
}

/* A request's way ------------------------------------------------------------------------------ */

struct ticket elevator_arrive(struct elevator *e, const struct moed_layer_info *layer,
                              size_t tokens, double now)
{
    struct stop *stop = stop_of(e, layer);

    if (e->waiting + e->boarded > 0)
        e->crowded_until = e->batches + CROWDED_LAPS * e->layer_count;
    else if (e->last_layer && layer < e->last_layer)
        review_absence(e, now);
    e->waiting++;
    expire_parties(e, now);

    struct ticket ticket = {layer, tokens, .arrived = now};
    welcome(e, stop, &ticket);
    ticket.is_rider &= e->batches < e->crowded_until;
    if (ticket.is_rider) {
        stop->riders++;
        stop->tokens += tokens;
    }
    if (e->idling_for) {
        e->awaited += e->idling_for == stop;
        e->strays += e->idling_for != stop;
    }
    return ticket;
}

void elevator_board(struct elevator *e, const struct ticket *ticket)
{
    struct stop *stop = stop_of(e, ticket->layer);

    e->waiting--;
    e->boarded++;
    e->boarded_in_time += ticket->in_time;
    if (ticket->is_rider) {
        stop->riders--;
        stop->tokens -= ticket->tokens;
    }
}

void elevator_depart(struct elevator *e, const struct moed_layer_info *layer, size_t requests,
                     size_t tokens, double batch_seconds, double now)
{
    bool is_punctual = 2 * e->boarded_in_time >= e->boarded;

    e->boarded = e->boarded_in_time = 0;
    if (requests == 0)
        return;
    stop_of(e, layer)->last_batch = ++e->batches;
    estimate(&e->read_seconds, batch_seconds / batch_cost(layer, (double)tokens));
    e->last_layer = layer;
    e->last_departure = now;
    if (e->batches % (REVIEW_LAPS * e->layer_count) == 0)
        review_strays(e);
    e->layers_in_use = 0;
    for (size_t i = 0; i < e->layer_count; i++)
        e->layers_in_use += is_in_use(e, &e->stops[i]);

    const struct moed_layer_info *next = elevator_next_layer(e, layer);
    if (!next)
        return;
    if (e->party_count == MAX_PARTIES)
        remove_party(e, &e->parties[0]);

    struct stop *stop = stop_of(e, next);
    struct party *party = &e->parties[e->party_count++];
    *party = (struct party){stop, requests, tokens, .missing = requests, .left = now};
    party->trusted = stop->trust >= min_trust && e->batches >= e->resting_until;
    party->is_punctual = is_punctual;
    set_due(e, party, now);
    if (next > layer)
        e->lap_gain += fmax(saving(e, stop, requests, tokens) - stop->pause, 0);
    if (e->rest_laps > 0)
        review_load(e);
}

/* Planning ------------------------------------------------------------------------------------- */

/* All the riders, whether they wait or are on their way. */
struct stock {
    size_t waiting, requests, tokens;
};

static bool is_awaited(const struct party *party)
{
    return party->trusted && party->is_punctual && party->state == ON_ITS_WAY;
}

/* Counts the riders, and sets each stop's expected. */
static struct stock take_stock(struct elevator *e)
{
    struct stock stock = {0};

    for (struct stop *stop = e->stops; stop < e->stops + e->layer_count; stop++) {
        stop->expected = 0;
        stock.waiting += stop->riders;
        stock.tokens += stop->tokens;
    }
    stock.requests = stock.waiting;
    for (const struct party *party = e->parties; party < e->parties + e->party_count; party++)
        if (is_awaited(party)) {
            party->stop->expected += party->missing;
            stock.requests += party->missing;
            stock.tokens += party->missing * party->tokens / party->size;
        }
    return stock;
}

/* The layers form a ring, so the rear is a matter of choice. This is the stop from which the sum of
 * the distances forwards to all the riders is least, as that sum is what they will wait in all.
 * So a straggler catches up with a crowd just ahead, but one far behind waits for it to come round.
 * Serving the rear lowers its sum and raises every other, so the choice is stable. */
static struct stop *find_rear(struct elevator *e, size_t riders)
{
    struct stop *rear = NULL;
    ptrdiff_t sum = 0, least = PTRDIFF_MAX; /* both less the first stop's sum */

    for (struct stop *stop = e->stops; stop < e->stops + e->layer_count; stop++) {
        size_t here = stop->riders + stop->expected;
        if (here > 0 && sum < least) {
            least = sum;
            rear = stop;
        }
        /* From the next stop, everybody is a layer nearer, but those here are a lap further. */
        sum += (ptrdiff_t)(here * e->layer_count) - (ptrdiff_t)riders;
    }
    return rear;
}

/* How many layers the streams at a layer can be trusted to go on for. */
static size_t reach_from(const struct elevator *e, const struct moed_layer_info *layer)
{
    size_t reach = 0;

    for (; reach + 1 < e->layer_count; reach++) {
        const struct stop *next = stop_ahead(e, layer, reach + 1);
        if (is_in_use(e, next) && next->trust < min_trust)
            break;
    }
    return reach;
}

/* When the last party that is awaited at a stop becomes overdue. */
static double last_due(const struct elevator *e, const struct stop *stop)
{
    double due = 0;

    for (const struct party *party = e->parties; party < e->parties + e->party_count; party++)
        if (party->stop == stop && is_awaited(party))
            due = fmax(due, party->due);
    return due;
}

/* Streams in step leave the team idle through every pause, while streams out of step fill each
 * other's pauses. So riders are held only if one shared batch saves more than a pause. The team
 * idles for missing riders only if it saves two, since groups that take turns already save half. */
struct elevator_plan elevator_plan(struct elevator *e, double now)
{
    expire_parties(e, now);
    e->idling_for = NULL;

    struct stock stock = take_stock(e);
    if (stock.waiting == 0)
        return (struct elevator_plan){0};

    const struct stop *rear = find_rear(e, stock.requests);
    double saved = saving(e, rear, stock.requests, stock.tokens);
    if (saved <= rear->pause)
        return (struct elevator_plan){0};

    struct elevator_plan plan = {layer_of(e, rear), .reach = reach_from(e, layer_of(e, rear))};
    if (rear->expected > 0 && saved > 2 * rear->pause) {
        plan.until = last_due(e, rear);
        e->idling_for = rear;
    } else if (rear->riders == 0) {
        plan.reach = 0; /* the others may use the rear's pause */
    }
    return plan;
}

bool elevator_holds(const struct elevator *e, const struct elevator_plan *plan,
                    const struct ticket *ticket, double now)
{
    if (!plan->rear || !ticket->is_rider || now >= ticket->arrived + ELEVATOR_MAX_HOLD)
        return false;

    size_t ahead = (e->layer_count + (size_t)(ticket->layer - plan->rear)) % e->layer_count;
    return ahead == 0 ? plan->until > 0 : ahead <= plan->reach;
}
