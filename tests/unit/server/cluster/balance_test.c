#include "server/cluster/balance.h"

#include "base/mem.h"
#include "tests/unit/check.h"

#include <stdio.h>
#include <string.h>
#include <sys/param.h>

static struct lease_table table;

static void add_projects(int count)
{
    for (int i = 0; i < count; i++) {
        struct lease_row *lease = array_push(table.leases, table.lease_count);
        snprintf(lease->project, sizeof(lease->project), "p%03d", i);
    }
}

/* It knows the projects from the `first` on. */
static struct server_row *add_server(size_t first)
{
    struct server_row *server = array_push(table.servers, table.server_count);

    *server = (struct server_row){(int64_t)table.server_count, SERVER_LIVE, .is_fresh = true,
                                  .is_settled = true};
    for (size_t i = first; i < table.lease_count; i++)
        map_put(&server->projects, table.leases[i].project, &table);
    return server;
}

static void lose_server(int64_t epoch)
{
    table.servers[epoch - 1].state = SERVER_GONE;
    for (size_t i = 0; i < table.lease_count; i++)
        if (table.leases[i].epoch == epoch)
            table.leases[i].epoch = 0;
}

static int count_of(int64_t epoch)
{
    int count = 0;

    for (size_t i = 0; i < table.lease_count; i++)
        count += table.leases[i].epoch == epoch;
    return count;
}

/* All servers read one table, and then act. Returns how many things they did. */
static int play_round(int *handovers)
{
    scoped_free struct lease_row *next = xalloc(table.lease_count * sizeof(*next));
    int takes = 0, givers = 0;

    memcpy(next, table.leases, table.lease_count * sizeof(*next));
    for (int64_t self = 1; self <= (int64_t)table.server_count; self++) {
        scoped_free enum lease_move *moves = balance_plan(&table, self);
        bool has_given = false;
        for (size_t i = 0; i < table.lease_count; i++) {
            if (moves[i] == MOVE_TAKE) {
                CHECK(!next[i].epoch);
                next[i].epoch = self;
                takes++;
            } else if (moves[i] == MOVE_GIVE && !has_given) {
                CHECK(next[i].epoch == self);
                next[i].epoch = 0;
                has_given = true;
            }
        }
        givers += has_given;
    }
    CHECK(givers <= (takes ? 0 : 1));
    memcpy(table.leases, next, table.lease_count * sizeof(*next));
    *handovers += givers;
    return takes + givers;
}

/* Returns how many handovers it took. */
static int settle(void)
{
    int handovers = 0;

    while (play_round(&handovers))
        CHECK(handovers <= 2 * (int)table.lease_count);
    return handovers;
}

static void test_projects_spread_with_the_fewest_moves(void)
{
    add_projects(12);
    add_server(0);
    CHECK(settle() == 0 && count_of(1) == 12);
    add_server(0);
    CHECK(settle() == 6 && count_of(2) == 6);
    add_server(0);
    CHECK(settle() == 4 && count_of(1) == 4 && count_of(2) == 4 && count_of(3) == 4);
    lose_server(1);
    CHECK(settle() == 0 && count_of(2) == 6 && count_of(3) == 6);
    lease_table_free(&table);
}

static void test_nothing_moves_without_need(void)
{
    add_projects(3);
    add_server(0);
    settle();
    add_server(0)->is_settled = false;
    add_server(0)->is_fresh = false;
    add_server(0)->state = SERVER_LEAVING;
    add_server(0)->state = SERVER_STARTING;
    CHECK(settle() == 0);
    table.servers[1].is_settled = table.leases[0].leaving = true;
    CHECK(settle() == 0);
    table.leases[0].leaving = false;
    CHECK(settle() == 1 && count_of(1) == 2 && count_of(2) == 1);
    CHECK(balance_has_successor(&table, 1));
    lose_server(2);
    CHECK(!balance_has_successor(&table, 1));
    lease_table_free(&table);
}

static void test_a_paused_server_holds_only_what_no_other_can(void)
{
    add_projects(4);
    add_server(0)->paused = true;
    CHECK(settle() == 0 && count_of(1) == 4);
    add_server(1);
    CHECK(settle() == 3 && table.leases[0].epoch == 1 && count_of(2) == 3);
    lease_table_free(&table);
}

static void test_a_project_waits_for_a_server_that_knows_it(void)
{
    add_projects(2);
    add_server(1);
    add_server(0);
    settle();
    CHECK(table.leases[0].epoch == 2);
    lose_server(2);
    settle();
    CHECK(!table.leases[0].epoch && table.leases[1].epoch == 1);
    map_free(&table.servers[1].projects);
    settle();
    CHECK(count_of(1) == 2);
    lease_table_free(&table);
}

static void test_any_comings_and_goings_end_even(void)
{
    for (unsigned seed = 0; seed < 100; seed++) {
        unsigned state = seed;
        add_projects(1 + rand_r(&state) % 40);
        add_server(0);
        for (int change = 0; change < 12; change++) {
            int most = 0, fewest = INT32_MAX;
            if (table.server_count > 1 && rand_r(&state) % 3 == 0)
                lose_server(2 + rand_r(&state) % ((int)table.server_count - 1));
            else
                add_server(0);
            settle();
            for (size_t i = 0; i < table.server_count; i++) {
                if (table.servers[i].state != SERVER_LIVE)
                    continue;
                most = MAX(most, count_of(table.servers[i].epoch));
                fewest = MIN(fewest, count_of(table.servers[i].epoch));
            }
            CHECK(most - fewest <= 1 && count_of(0) == 0);
        }
        lease_table_free(&table);
    }
}

int main(void)
{
    test_projects_spread_with_the_fewest_moves();
    test_nothing_moves_without_need();
    test_a_paused_server_holds_only_what_no_other_can();
    test_a_project_waits_for_a_server_that_knows_it();
    test_any_comings_and_goings_end_even();
    return 0;
}
