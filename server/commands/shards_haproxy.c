/* shards_haproxy.c - writes config/deploy/haproxy.cfg again, with the routes of another cluster. */
#include <stdio.h>

#include "base/embed.h"
#include "base/text.h"
#include "server/commands/shards.h"

EMBED(haproxy_example, "config/deploy/haproxy.cfg");

/* What comes before this line of the example is the same for every cluster. */
static const char routes_heading[] = "    # The routes of ";

static const char host_characters[] =
    "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789.-_:[]";

/* Fails unless --hosts is host names with + or , between them. */
static enum status check_hosts(const char *hosts, struct error *err)
{
    const char *at = hosts;

    do {
        at += strspn(at, " ");
        size_t length = strspn(at, host_characters);
        at += length + strspn(at + length, " ");
        if (!length || !strchr(",+", *at))
            return fail(err, ERR_USAGE,
                        "--hosts takes HOST or HOST:PORT, with + between replicas and , between "
                        "shards; not %s",
                        hosts);
    } while (*at++);
    return OK;
}

/* Prints the frontend's rules: when the cluster is ready, and which shard gets which layers. */
static void print_rules(const struct cluster *cluster)
{
    const struct moed_model_info *model = moed_describe(cluster->model);

    printf("%s%s.\n", routes_heading, model->name);
    for (size_t s = 0; s < cluster->count; s++)
        printf("    acl incomplete nbsrv(shard%zu) eq 0\n", s);
    puts("    http-request deny deny_status 503 if asks_if_ready incomplete");
    for (size_t s = 0; s < cluster->count; s++) {
        const struct moed_layer_info *layers = model->layers + cluster->shards[s].first_layer;
        printf("    use_backend shard%zu if { var(txn.layer) -m int %u:%u }\n", s, layers[0].index,
               layers[cluster->shards[s].layer_count - 1].index);
    }
    puts("    # Any shard can answer the rest.");
    for (size_t s = 0; s < cluster->count; s++)
        printf("    use_backend shard%zu if { nbsrv(shard%zu) gt 0 }\n", s, s);
}

/* Prints a server line for each host before the next comma, with port 8080 unless the host names a
 * port. Returns the text after that comma. */
static const char *print_servers(const char *hosts)
{
    unsigned replica = 0;

    do {
        hosts += strspn(hosts, " ");
        int length = (int)strspn(hosts, host_characters);
        bool has_port = memchr(hosts, ':', length) && hosts[length - 1] != ']';

        printf("    server replica%u %.*s%s\n", replica++, length, hosts, has_port ? "" : ":8080");
        hosts += strcspn(hosts, ",+");
    } while (*hosts++ == '+');
    return hosts;
}

enum status cluster_print_haproxy(const char *hosts, const struct cluster *cluster,
                                  struct error *err)
{
    if (hosts)
        TRY(check_hosts(hosts, err));
    printf("%.*s", (int)(strstr(haproxy_example, routes_heading) - haproxy_example),
           haproxy_example);
    print_rules(cluster);

    for (size_t s = 0; s < cluster->count; s++) {
        printf("\nbackend shard%zu\n"
               "    http-error status 503 content-type application/json hdr Retry-After 1 "
               "string '{\"error\": \"no replica of shard %zu (layers %s) is ready\"}'\n",
               s, s, cluster->shards[s].layers.text);
        if (hosts)
            hosts = print_servers(hosts);
        else
            printf("    server-template replica 16 \"moed-%zu${MOED_DOMAIN}:8080\" resolvers dns "
                   "init-addr none\n",
                   s);
    }
    if (!hosts)
        puts("\nresolvers dns\n    parse-resolv-conf\n    accepted_payload_size 8192\n"
             "    hold obsolete 2s");
    return OK;
}
