#include "server/cluster/balance.h"

#include "base/mem.h"

#define NOBODY SIZE_MAX

struct tally {
    const struct lease_table *table;
    size_t *counts; /* Of projects, for each server. */
};

static bool can_take(const struct server_row *server)
{
    return server->state == SERVER_LIVE && server->is_fresh;
}

static bool knows(const struct server_row *server, const char *project)
{
    return map_get(&server->projects, project) != NULL;
}

/* Lower is better. A paused server only delays runs; one that lacks their project fails them. */
static int unfitness(const struct server_row *server, const char *project)
{
    return 2 * !knows(server, project) + server->paused;
}

static size_t index_of(const struct lease_table *table, int64_t epoch)
{
    const struct server_row *server = lease_table_server(table, epoch);

    return server ? (size_t)(server - table->servers) : NOBODY;
}

/* A project waits for a server that knows it, even one that is being restarted. */
static size_t find_taker(const struct tally *tally, const char *project, bool only_settled)
{
    const struct server_row *servers = tally->table->servers;
    size_t best = NOBODY;
    bool is_known = false;

    for (size_t i = 0; i < tally->table->server_count; i++) {
        is_known |= knows(&servers[i], project);
        if (!can_take(&servers[i]) || (only_settled && !servers[i].is_settled))
            continue;
        int gain = best == NOBODY
                       ? 1
                       : unfitness(&servers[best], project) - unfitness(&servers[i], project);
        if (gain > 0 || (gain == 0 && tally->counts[i] < tally->counts[best]))
            best = i;
    }
    return best != NOBODY && is_known && !knows(&servers[best], project) ? NOBODY : best;
}

/* Returns whether any server is to take one. */
static bool assign_free(struct tally *tally, size_t self, enum lease_move *moves)
{
    const struct lease_table *table = tally->table;
    bool any = false;

    for (size_t i = 0; i < table->lease_count; i++) {
        const struct lease_row *lease = &table->leases[i];
        size_t taker = lease->epoch ? NOBODY : find_taker(tally, lease->project, false);
        if (taker == NOBODY)
            continue;
        any = true;
        tally->counts[taker]++;
        if (taker == self)
            moves[i] = MOVE_TAKE;
    }
    return any;
}

static bool should_move(const struct tally *tally, size_t holder, const char *project)
{
    const struct server_row *servers = tally->table->servers;

    if (holder == NOBODY || !can_take(&servers[holder]))
        return false;
    size_t taker = find_taker(tally, project, true);
    if (taker == NOBODY)
        return false;
    int gain = unfitness(&servers[holder], project) - unfitness(&servers[taker], project);
    return gain > 0 || (gain == 0 && tally->counts[holder] >= tally->counts[taker] + 2);
}

/* Of the servers that have a project to give, the one that holds the most goes first. */
static void offer(const struct tally *tally, size_t self, enum lease_move *moves)
{
    const struct lease_table *table = tally->table;
    size_t giver = NOBODY;

    for (size_t i = 0; i < table->lease_count; i++) {
        size_t holder = index_of(table, table->leases[i].epoch);
        if (!should_move(tally, holder, table->leases[i].project))
            continue;
        if (giver == NOBODY || tally->counts[holder] > tally->counts[giver])
            giver = holder;
        if (holder == self)
            moves[i] = MOVE_GIVE;
    }
    for (size_t i = 0; giver != self && i < table->lease_count; i++)
        moves[i] = MOVE_NONE;
}

enum lease_move *balance_plan(const struct lease_table *table, int64_t self)
{
    enum lease_move *moves = xalloc((table->lease_count + 1) * sizeof(*moves));
    scoped_free size_t *counts = xalloc((table->server_count + 1) * sizeof(*counts));
    struct tally tally = {table, counts};
    bool is_moving = false;

    for (size_t i = 0; i < table->lease_count; i++) {
        size_t holder = index_of(table, table->leases[i].epoch);
        if (holder != NOBODY)
            counts[holder]++;
        is_moving |= table->leases[i].leaving;
    }
    if (!assign_free(&tally, index_of(table, self), moves) && !is_moving)
        offer(&tally, index_of(table, self), moves);
    return moves;
}

bool balance_has_successor(const struct lease_table *table, int64_t self)
{
    for (size_t i = 0; i < table->server_count; i++)
        if (table->servers[i].epoch != self && can_take(&table->servers[i]))
            return true;
    return false;
}
