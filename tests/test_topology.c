/* Tests seats, pinning and the placement of weights on machines that hwloc makes up.
 *
 * A process has one topology, so each machine's tests run in a child of their own. This program
 * replaces hwloc's calls to the kernel, and notes what the engine asks of them.
 */
#include <errno.h>
#include <omp.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "experts/api/handles.h"
#include "experts/formats/bf12.h"
#include "experts/threads/seating.h"
#include "experts/threads/team.h"
#include "tests/support/calls.h"

enum { MIB = 1 << 20, MOST_CPUS = 64, MOST_NODES = 8, MOST_BINDINGS = 256 };

/* What a team of some size should get. */
struct expectation {
    unsigned threads;
    const char *pins; /* each thread's CPUs; NULL if they are not checked */
    size_t cache_mib;
    unsigned seats[MOST_NODES]; /* on each node; none if the weights should not be shared */
};

static const struct machine {
    const char *name, *synthetic;
    const char *affinity;   /* NULL for every CPU */
    const char *memoryless; /* nodes */
    const char *slow;       /* the CPUs of efficiency cores */
    unsigned full_team;
    struct expectation teams[8]; /* the first loads the weights */
} machines[] = {
    {"one socket", "pack:1 [numa] l3:1(size=32MiB) core:4 pu:2", .full_team = 4,
     .teams = {{4, "0-1 2-3 4-5 6-7", 32, {0}},
               {8, "0 1 2 3 4 5 6 7", 32, {0}},
               {6, "0 1 2 4 5 6", 32, {0}},
               {3, "0-7 0-7 0-7", 32, {0}},
               {9, "0-7 0-7 0-7 0-7 0-7 0-7 0-7 0-7 0-7", 32, {0}}}},
    {"two sockets", "pack:2 [numa] l3:2(size=16MiB) core:2 pu:2", .full_team = 8,
     .teams = {{8, "0-1 2-3 4-5 6-7 8-9 10-11 12-13 14-15", 64, {4, 4}},
               {4, "0-3 4-7 8-11 12-15", 64, {2, 2}},
               {3, "0-7 0-7 8-15", 48, {2, 1}},
               {2, "0-7 8-15", 32, {1, 1}},
               {1, "0-15", 16, {0}}}},
    {"eight nodes", "pack:2 l3:4(size=8MiB) [numa] core:2 pu:1", .full_team = 16,
     .teams = {{16, "0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15", 64, {2, 2, 2, 2, 2, 2, 2, 2}},
               {12, NULL, 64, {2, 1, 2, 1, 2, 1, 2, 1}},
               {8, "0-1 2-3 4-5 6-7 8-9 10-11 12-13 14-15", 64, {1, 1, 1, 1, 1, 1, 1, 1}},
               {2, "0-15 0-15", 16, {0}}}},
    {"one cache above two nodes", "pack:1 l3:1(size=60MiB) group:2 [numa] core:4 pu:1",
     .full_team = 8, .teams = {{4, "0-3 0-3 4-7 4-7", 60, {2, 2}}}},
    {"hybrid cores", "pack:1 [numa] l3:1(size=24MiB) core:8 pu:2", .affinity = "0,2,4,6,8-15",
     .slow = "0-7", .full_team = 4,
     .teams = {{4, "8-9 10-11 12-13 14-15", 24, {0}},
               {6, "0 4 8-9 10-11 12-13 14-15", 24, {0}},
               {10, "0 2 4 6 8 9 10 12 13 14", 24, {0}}}},
    {"mostly efficiency cores", "pack:1 [numa] l3:1(size=12MiB) core:10 pu:1", .slow = "2-9",
     .full_team = 10, .teams = {{10, "0 1 2 3 4 5 6 7 8 9", 12, {0}}}},
    {"nodes with no memory", "pack:2 l3:2(size=8MiB) [numa] core:2 pu:1", .memoryless = "1-2",
     .full_team = 8,
     .teams = {{8, "0 1 2 3 4 5 6 7", 32, {4, 0, 0, 4}}, {2, "0-3 4-7", 16, {1, 0, 0, 1}}}},
    {"memory expanders", "[numa] pack:2 [numa] [numa] l3:1(size=8MiB) core:2 pu:1", .full_team = 4,
     .teams = {{4, "0 1 2 3", 16, {2, 0, 2}}}},
    {"an uneven cpuset", "pack:3 [numa] l3:1(size=32MiB) core:8 pu:1", .affinity = "2-7,20-21",
     .full_team = 8,
     .teams = {{8, "2 3 4 5 6 7 20 21", 64, {6, 0, 2}}, {4, "2-7 2-7 2-7 20-21", 64, {3, 0, 1}}}},
};

static const struct machine *machine;

/* The kernel --------------------------------------------------------------------------------- */

static struct binding {
    const uint8_t *begin, *end;
    int node;
} bindings[MOST_BINDINGS];
static size_t binding_count;

static char pins[MOST_CPUS][32];
static hwloc_membind_policy_t memory_policy = HWLOC_MEMBIND_FIRSTTOUCH;
static int refusal;
static int current_cpus[MOST_CPUS]; /* by OpenMP's number for a thread */

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
int hwloc_get_cpubind(hwloc_topology_t hwloc, hwloc_cpuset_t set, UNUSED int flags)
{
    return machine->affinity ? hwloc_bitmap_list_sscanf(set, machine->affinity)
                             : hwloc_bitmap_copy(set, hwloc_topology_get_topology_cpuset(hwloc));
}

int hwloc_set_cpubind(UNUSED hwloc_topology_t hwloc, hwloc_const_cpuset_t set, UNUSED int flags)
{
    hwloc_bitmap_list_snprintf(pins[omp_get_thread_num()], sizeof *pins, set);
    return 0;
}

int hwloc_get_membind(UNUSED hwloc_topology_t hwloc, UNUSED hwloc_bitmap_t set,
                      hwloc_membind_policy_t *policy, UNUSED int flags)
{
    *policy = memory_policy;
    return 0;
}

int hwloc_set_area_membind(UNUSED hwloc_topology_t hwloc, const void *start, size_t bytes,
                           hwloc_const_bitmap_t nodes, UNUSED hwloc_membind_policy_t policy,
                           UNUSED int flags)
{
    assert_int_equal(((uintptr_t)start | bytes) % (size_t)getpagesize(), 0);
    assert_int_equal(hwloc_bitmap_weight(nodes), 1);
    bindings[binding_count++ % MOST_BINDINGS] =
        (struct binding){start, (const uint8_t *)start + bytes, hwloc_bitmap_first(nodes)};
    errno = refusal;
    return refusal ? -1 : 0;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

int sched_getcpu(void)
{
    return current_cpus[omp_get_thread_num()];
}

/* The node to which an address was last bound, or -1. */
static int node_at(const uint8_t *address)
{
    for (size_t i = binding_count; i-- > 0;)
        if (bindings[i].begin <= address && address < bindings[i].end)
            return bindings[i].node;
    return -1;
}

/* Threads ------------------------------------------------------------------------------------ */

/* The number of nodes that should share a team's weights. */
static unsigned nodes_of(const struct expectation *team)
{
    unsigned nodes = 0;

    for (size_t n = 0; n < MOST_NODES; n++)
        nodes += team->seats[n] > 0;
    return nodes ? nodes : 1;
}

/* The node on which a seat should be. */
static int node_of_seat(const struct expectation *team, unsigned seat)
{
    int node = 0;

    for (; seat >= team->seats[node]; node++)
        seat -= team->seats[node];
    return node;
}

static void threads_are_counted_and_pinned(UNUSED void **state)
{
    assert_int_equal(topology_full_team(), machine->full_team);
    for (const struct expectation *team = machine->teams; team->threads; team++) {
        char all[512] = "";

        assert_int_equal(moed_cache_bytes(team->threads), team->cache_mib * MIB);
        moed_pin_threads(team->threads);
        for (unsigned i = 0; i < team->threads; i++)
            snprintf(all + strlen(all), sizeof all - strlen(all), "%s%s", i ? " " : "", pins[i]);
        if (team->pins)
            assert_string_equal(all, team->pins);
    }
}

/* Has the threads take seats, with thread i on the CPU of seat (i * step + shift) % threads. */
static void take_seats(struct seating *seating, unsigned threads, unsigned step, unsigned shift,
                       unsigned *seats)
{
    uint64_t taken = 0;

    seating_open(seating, threads);
    for (unsigned i = 0; i < threads; i++) {
        current_cpus[0] =
            (int)topology_seat(threads, (i * step + shift) % threads)->within[SCOPE_CPU]->os_index;
        seats[i] = seating_take(seating, i);
        taken |= UINT64_C(1) << seats[i];
    }
    assert_int_equal(taken, (UINT64_C(1) << threads) - 1);
}

static void a_thread_takes_a_seat_where_it_runs(UNUSED void **state)
{
    static struct seating seating;
    unsigned seats[MOST_CPUS];

    for (const struct expectation *team = machine->teams; team->threads; team++) {
        const unsigned threads = team->threads;

        take_seats(&seating, threads, 1, 0, seats); /* as if pinned */
        for (unsigned i = 0; i < threads; i++)
            assert_int_equal(seats[i], i);
        take_seats(&seating, threads, threads - 1, 1, seats); /* backwards */
        for (unsigned i = 0; i < threads && nodes_of(team) > 1; i++)
            assert_int_equal(node_of_seat(team, seats[i]),
                             node_of_seat(team, (i * (threads - 1) + 1) % threads));
        take_seats(&seating, threads, 0, threads - 1, seats); /* all on one CPU */
    }
}

struct roll_call {
    struct team *team;
    atomic_uint present;
    double starts[MOST_CPUS]; /* the middle of each thread's first claim; 0 until then */
};

/* Notes a thread's first claim, and holds it until every thread has one, so that none is stolen. */
static void answer_roll_call(void *context, UNUSED struct seat seat, struct claim claim)
{
    struct roll_call *call = context;
    double *start = &call->starts[omp_get_thread_num()];

    if (*start > 0)
        return;
    *start = (claim.from + claim.to) / 2;
    for (call->present++; call->present < team_threads(call->team);)
        usleep(100);
}

static void call_the_roll(void *context)
{
    struct roll_call *call = context;

    team_run(call->team, &(struct phase){answer_roll_call, call, .most_claims = 1000});
}

/* The threads run in the reverse of the machine's order, so the leader is on the last node. */
static void unpinned_threads_start_on_their_own_nodes_work(UNUSED void **state)
{
    const struct expectation *team = machine->teams;
    const unsigned threads = team->threads;
    struct roll_call call = {.team = team_create(threads)};

    for (unsigned i = 0; i < threads; i++)
        current_cpus[i] = (int)topology_seat(threads, threads - 1 - i)->within[SCOPE_CPU]->os_index;
    team_work(call.team, threads, call_the_roll, &call);
    for (unsigned i = 0; i < threads; i++)
        assert_int_equal(node_of_seat(team, (unsigned)(call.starts[i] * threads)),
                         node_of_seat(team, threads - 1 - i));
    team_destroy(call.team);
}

/* Weights ------------------------------------------------------------------------------------ */

/* Expects a matrix's panels to be bound to the team's nodes, in order, and in proportion to their
 * seats. A panel is judged by its middle, since a page at a boundary belongs to one node. */
static void assert_placed(const struct matrix *m, const struct expectation *team)
{
    const size_t panels = matrix_panels(m);
    size_t held[MOST_NODES] = {0};

    assert_true(m->panel_bytes >= 2 * (size_t)getpagesize());
    for (size_t p = 0, last = 0; p < panels; p++) {
        const int node = node_at(matrix_panel(m, p) + m->panel_bytes / 2);
        if (nodes_of(team) == 1) {
            assert_int_equal(node, -1);
            assert_ptr_equal(matrix_panel(m, p), m->panels + p * m->panel_bytes);
            continue;
        }
        assert_in_range(node, last, MOST_NODES - 1);
        last = (size_t)node;
        held[node]++;
    }
    for (size_t n = 0; n < MOST_NODES; n++)
        assert_true(labs((long)(held[n] * team->threads - panels * team->seats[n])) <
                    team->threads);
}

static void assert_experts_placed(const struct layer *layer, const struct expectation *team)
{
    for (size_t e = 0; e < layer->rule.experts; e++)
        for (enum moed_projection p = 0; p < MOED_PROJECTION_COUNT; p++)
            assert_placed(&expert_projection(&layer->experts[e], p)->matrix, team);
}

static struct moed_matrices *pack(const struct moed_tensor *tensor, struct moed_packing packing)
{
    struct moed_matrices *matrices;

    assert_works(moed_pack(tensor, &packing, &matrices, error));
    return matrices;
}

/* The memory is the caller's, as in the plugin, and no page outside it may be bound. */
static void every_node_holds_rows_of_every_matrix(UNUSED void **state)
{
    struct random_tensor t = random_tensor_create("F32", 3, 23 * PANEL_ROWS - 5, 64, 0);
    const size_t bytes = moed_packed_bytes(&t.tensor, NULL);
    uint8_t *memory = aligned_alloc(CACHE_LINE, bytes);

    for (const struct expectation *team = machine->teams; team->threads; team++) {
        binding_count = 0;
        struct moed_matrices *m =
            pack(&t.tensor, (struct moed_packing){.threads = team->threads, .memory = memory});

        assert_int_equal(moed_matrices_numa(m).nodes, nodes_of(team));
        assert_int_equal(binding_count, nodes_of(team) > 1 ? nodes_of(team) : 0);
        for (size_t i = 0; i < binding_count; i++)
            assert_true(bindings[i].begin >= memory && bindings[i].end <= memory + bytes);
        for (size_t e = 0; e < t.tensor.count; e++)
            assert_placed(&m->experts[e].up.matrix, team);
        moed_matrices_destroy(m);
    }
    free(memory);
    random_tensor_destroy(&t);
}

/* Multiplies the same tokens by each of two packings of a tensor, and expects the same bits. */
static void assert_same_products(struct moed_workspace *workspace, const struct moed_tensor *tensor,
                                 struct moed_matrices *const packings[2])
{
    enum { TOKENS = 3, MOST = 512 };
    static const int32_t choices[TOKENS] = {1, 0, 1};
    static float x[TOKENS * MOST], y[2][TOKENS * MOST];

    for (size_t i = 0; i < COUNT_OF(x); i++)
        x[i] = (float)(i * 37 % 101) / 50 - 1;
    for (size_t i = 0; i < 2; i++)
        assert_works(moed_multiply(
            workspace, &(struct moed_product){packings[i], TOKENS, 1, choices, x, y[i]}, error));
    assert_memory_equal(y[0], y[1], TOKENS * tensor->rows * sizeof(float));
}

/* Gives every third step of a bf16 tensor's rows 32 different exponents, too many for 12 bits. */
static void spread_exponents(const struct moed_tensor *tensor)
{
    uint16_t *values = (uint16_t *)tensor->data;

    for (size_t i = 0; i < tensor->count * tensor->rows * tensor->cols; i++)
        if (i % tensor->cols / STEP % 3 == 0)
            values[i] = (uint16_t)((values[i] & 0x80ff) | (32 + i % STEP) << 8);
}

static void shares_change_no_bit_in_any_type(UNUSED void **state)
{
    const unsigned threads = machine->teams->threads;
    struct moed_workspace *workspace = create_workspace(NULL, 2, 0);

    for (const struct block_type *type = block_types; type->name; type++) {
        struct random_tensor t = random_tensor_create(type->name, 2, 5 * PANEL_ROWS + 7, 256, 0);
        const bool spills = strcmp(type->name, "BF16") == 0;

        if (spills)
            spread_exponents(&t.tensor);
        struct moed_matrices *packings[] = {
            pack(&t.tensor, (struct moed_packing){.threads = threads}),
            pack(&t.tensor, (struct moed_packing){.threads = 1})};
        const struct matrix *shared = &packings[0]->experts[1].up.matrix;

        assert_int_equal(matrix_shares(shared), nodes_of(machine->teams));
        if (shared->format == FORMAT_BF12)
            assert_non_null(bf12_spill(matrix_panel(shared, 4)));
        if (!spills)
            check_product(workspace, &t, packings[0], 2, 2);
        assert_same_products(workspace, &t.tensor, packings);
        moed_matrices_destroy(packings[0]);
        moed_matrices_destroy(packings[1]);
        random_tensor_destroy(&t);
    }
    moed_workspace_destroy(workspace);
}

/* Without the hint, gate and up lie on different nodes, but the results are as right. */
static void fused_gate_and_up_are_shared_alike(UNUSED void **state)
{
    const struct expectation *team = machine->teams;
    struct moed_workspace *workspace = create_workspace(NULL, team->threads, 0);
    struct reference r = reference_create((struct reference_options){
        3, 100, 9 * PANEL_ROWS, {"F32", "F32", "F32"}, .fused = true, .biased = true});

    for (int hinted = 0; hinted < 2; hinted++) {
        binding_count = 0;
        struct moed_matrices *both =
            pack(&r.tensors[MOED_UP].tensor,
                 (struct moed_packing){.threads = team->threads, .gate_and_up = hinted});
        struct moed_matrices *down =
            pack(&r.tensors[MOED_DOWN].tensor, (struct moed_packing){.threads = team->threads});
        const struct moed_linear linears[] = {{both, .biases = r.biases[MOED_UP]},
                                              {both, .biases = r.biases[MOED_UP]},
                                              {down, .biases = r.biases[MOED_DOWN]}};
        struct moed_layer *layer;

        assert_works(moed_layer_create(linears, &layer, error));
        if (hinted && nodes_of(team) > 1)
            assert_experts_placed(layer->layer, team);
        for (unsigned request = 0; request < REQUEST_COUNT; request++)
            check_request(workspace, layer, &r, request, 5, 2, &silu);
        check_product(workspace, &r.tensors[MOED_UP], both, 2, 2);
        moed_layer_destroy(layer);
        moed_matrices_destroy(both);
        moed_matrices_destroy(down);
    }
    reference_destroy(&r);
    moed_workspace_destroy(workspace);
}

static struct moed_model *load(struct moed_options options, unsigned threads)
{
    struct moed_model *model;

    binding_count = 0;
    assert_works(moed_open(&options, &model, error));
    assert_works(moed_load(model, threads, NULL, NULL, error));
    return model;
}

enum { MODEL_TOKENS = 40, MOST_WIDTH = 320 };

/* Runs the model's last layer, on one token and then on the others. */
static void forward(const struct moed_model *model, unsigned threads, float *y)
{
    static float x[MODEL_TOKENS * MOST_WIDTH], weights[MODEL_TOKENS * 8];
    static int32_t experts[COUNT_OF(weights)];
    const struct moed_model_info *info = moed_describe(model);
    const struct moed_layer_info *layer = &info->layers[info->layer_count - 1];
    struct moed_workspace *workspace = create_workspace(model, threads, MODEL_TOKENS);
    const struct moed_span all = {MOED_FORWARD,       MODEL_TOKENS,      layer->top_k, x, y,
                                  .experts = experts, .weights = weights};

    assert_true(layer->d_model <= MOST_WIDTH && layer->top_k <= 8);
    for (size_t i = 0; i < COUNT_OF(x); i++)
        x[i] = (float)(i * 61 % 103) / 51 - 1;
    for (size_t first = 0; first < 2; first++) {
        struct moed_span span = moed_slice(layer, &all, first, first ? MODEL_TOKENS - 1 : 1);
        assert_works(moed_run(workspace, layer->handle, &span, 1, error));
    }
    moed_workspace_destroy(workspace);
}

static const struct moed_options wide = {"tests/models/shares.json", "0-1", .random_weights = true,
                                         .weights = MOED_WEIGHTS_F32};

static void a_model_is_shared_and_gives_the_same_bits(UNUSED void **state)
{
    const struct expectation *team = machine->teams;
    const struct moed_options models[] = {
        wide,
        {wide.model, .random_weights = true, .weights = MOED_WEIGHTS_Q4},
        {"tests/models/many_experts.json", .random_weights = true}, /* its router has shares */
        {.model = "tests/fixtures/gpt_oss"},
        {.model = "tests/fixtures/deepseek_v3"},
    };

    for (size_t i = 0; i < COUNT_OF(models); i++) {
        struct moed_options plain = models[i];
        float y[2][MODEL_TOKENS * MOST_WIDTH] = {0};

        plain.no_numa = true;
        struct moed_model *whole = load(plain, team->threads);
        assert_int_equal(binding_count, 0);
        struct moed_model *shared = load(models[i], team->threads);

        assert_int_equal(whole->info.numa.nodes, 1);
        assert_int_equal(shared->info.numa.nodes, nodes_of(team));
        assert_in_range(binding_count, 0, nodes_of(team));
        for (size_t l = 0; i == 0 && l < shared->info.layer_count; l++)
            assert_experts_placed(&shared->model->layers[l], team);
        assert_string_equal(shared->info.layers->etag, whole->info.layers->etag);
        forward(whole, 1, y[0]);
        forward(shared, team->threads, y[1]);
        assert_memory_equal(y[0], y[1], sizeof y[0]);
        moed_close(whole);
        moed_close(shared);
    }
}

static void a_policy_wins_and_a_refusal_is_reported(UNUSED void **state)
{
    const struct expectation *team = machine->teams;
    struct moed_options options = wide;

    options.layers = "0";
    for (memory_policy = HWLOC_MEMBIND_BIND; memory_policy <= HWLOC_MEMBIND_INTERLEAVE;
         memory_policy++) {
        struct moed_model *model = load(options, team->threads);
        assert_int_equal(binding_count, 0);
        assert_int_equal(model->info.numa.nodes, 1);
        moed_close(model);
    }
    memory_policy = HWLOC_MEMBIND_FIRSTTOUCH;
    refusal = EPERM;
    struct moed_model *model = load(options, team->threads);
    assert_int_equal(model->info.numa.refusal, nodes_of(team) > 1 ? EPERM : 0);
    moed_close(model);
    refusal = 0;
}

/* Machines ----------------------------------------------------------------------------------- */

/* Tells hwloc the top frequency of some CPUs. */
static bool set_frequency(hwloc_topology_t hwloc, hwloc_cpuset_t cpus, char *megahertz)
{
    struct hwloc_info_s info = {"FrequencyMaxMHz", megahertz};

    return hwloc_cpukinds_register(hwloc, cpus, -1, 1, &info, 0) == 0;
}

/* Writes the machine as hwloc's XML, which can say more than a synthetic description. On a hybrid
 * CPU, the last core is a little faster than the other performance cores. */
static bool write_machine(const char *path)
{
    hwloc_bitmap_t set = hwloc_bitmap_alloc();
    hwloc_topology_t hwloc;
    bool ok = hwloc_topology_init(&hwloc) == 0 &&
              hwloc_topology_set_synthetic(hwloc, machine->synthetic) == 0 &&
              hwloc_topology_load(hwloc) == 0;

    if (machine->memoryless)
        hwloc_bitmap_list_sscanf(set, machine->memoryless);
    for (hwloc_obj_t node = NULL;
         ok && (node = hwloc_get_next_obj_by_type(hwloc, HWLOC_OBJ_NUMANODE, node));)
        node->attr->numanode.local_memory =
            hwloc_bitmap_isset(set, node->os_index) ? 0 : 1024 * MIB;
    if (ok && machine->slow) {
        ok = hwloc_bitmap_list_sscanf(set, machine->slow) == 0 && set_frequency(hwloc, set, "3800");
        hwloc_bitmap_andnot(set, hwloc_topology_get_topology_cpuset(hwloc), set);
        hwloc_obj_t best =
            hwloc_get_pu_obj_by_os_index(hwloc, (unsigned)hwloc_bitmap_last(set))->parent;
        hwloc_bitmap_andnot(set, set, best->cpuset);
        ok = ok && set_frequency(hwloc, set, "5000") && set_frequency(hwloc, best->cpuset, "5300");
    }
    ok = ok && hwloc_topology_export_xml(hwloc, path, 0) == 0;
    hwloc_topology_destroy(hwloc);
    hwloc_bitmap_free(set);
    return ok;
}

static int test_machine(void)
{
    const struct CMUnitTest everywhere[] = {
        cmocka_unit_test(threads_are_counted_and_pinned),
        cmocka_unit_test(a_thread_takes_a_seat_where_it_runs),
        cmocka_unit_test(every_node_holds_rows_of_every_matrix),
    };
    const struct CMUnitTest on_several_nodes[] = {
        cmocka_unit_test(unpinned_threads_start_on_their_own_nodes_work),
        cmocka_unit_test(shares_change_no_bit_in_any_type),
        cmocka_unit_test(fused_gate_and_up_are_shared_alike),
        cmocka_unit_test(a_model_is_shared_and_gives_the_same_bits),
        cmocka_unit_test(a_policy_wins_and_a_refusal_is_reported),
    };
    char path[] = "/tmp/moed-machine-XXXXXX";

    printf("On %s:\n", machine->name);
    if (close(mkstemp(path)) != 0 || !write_machine(path) || setenv("HWLOC_XMLFILE", path, 1) != 0)
        return 1;
    topology_get();
    unlink(path);
    return cmocka_run_group_tests(everywhere, NULL, NULL) +
           (nodes_of(machine->teams) > 1 ? cmocka_run_group_tests(on_several_nodes, NULL, NULL)
                                         : 0);
}

int main(void)
{
    int failed = 0, status;

    for (machine = machines; machine < machines + COUNT_OF(machines); machine++) {
        const pid_t child = fork();
        if (child == 0)
            return test_machine();
        failed += waitpid(child, &status, 0) != child || status != 0;
    }
    return failed;
}
