/* Who waits for whom in the store. The slow reads cannot end until all the other jobs have. */
#include "base/mem.h"
#include "storage/db.h"
#include "storage/store.h"
#include "tests/unit/check.h"

#include <event2/event.h>
#include <ftw.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define WRITES 600 /* More than one commit takes. */

static int gate, awaited, slow_ones_done, numbers[WRITES], writes_done;

static int wait_for_gate(struct db *db, void *arg, struct error *err)
{
    CHECK(poll(&(struct pollfd){.fd = gate, .events = POLLIN}, 1, 60000) == 1);
    return 0;
}

static void on_slow_done(void *arg, const struct error *err)
{
    CHECK(!err);
    slow_ones_done++;
}

static int read_meta(struct db *db, void *arg, struct error *err)
{
    return db_run(db, err, "SELECT * FROM meta", "");
}

static void on_quick_done(void *arg, const struct error *err)
{
    CHECK(!err && slow_ones_done == 0);
    if (--awaited == 0)
        CHECK(eventfd_write(gate, 1) == 0);
}

static void test_turns(struct store *store, struct event_base *base)
{
    gate = eventfd(0, 0);
    for (int i = 0; i < 50; i++) {
        store_read(store, "busy", wait_for_gate, on_slow_done, NULL);
        store_lookup(store, "looking", wait_for_gate, on_slow_done, NULL);
    }
    awaited = 3;
    store_read(store, "other", read_meta, on_quick_done, NULL);
    store_lookup(store, "busy", read_meta, on_quick_done, NULL);
    store_write(store, read_meta, on_quick_done, NULL);
    while (slow_ones_done < 100)
        event_base_loop(base, EVLOOP_ONCE);
    close(gate);
}

static int write_number(struct db *db, void *arg, struct error *err)
{
    int64_t number = (int *)arg - numbers;

    if (db_run(db, err, "INSERT INTO meta VALUES ('n' || ?1, ?1)", "i", number) < 0)
        return -1;
    return number % 3 ? 0 : error_set(err, ERR_CONFLICT, "refused", "a multiple of three");
}

static void on_written(void *arg, const struct error *err)
{
    CHECK((int *)arg - numbers == writes_done);
    CHECK((err != NULL) == (writes_done++ % 3 == 0));
}

static int check_numbers(struct db *db, void *arg, struct error *err)
{
    scoped_stmt struct stmt *stmt = db_query(
        db, err, "SELECT count(*), sum(value % 3 = 0) FROM meta WHERE name GLOB 'n[0-9]*'", "");

    CHECK(db_step(db, stmt, err) == 1);
    CHECK(db_int(stmt, 0) == WRITES / 3 * 2 && db_int(stmt, 1) == 0);
    return 0;
}

static void test_writes_keep_their_order_and_fail_alone(struct store *store)
{
    struct error err;

    for (int i = 0; i < WRITES; i++)
        store_write(store, write_number, on_written, &numbers[i]);
    store_drain(store);
    CHECK(writes_done == WRITES && store_read_at_start(store, check_numbers, NULL, &err) == 0);
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *place)
{
    return remove(path);
}

int main(void)
{
    char directory[] = "/tmp/reprise-store-XXXXXX";
    struct event_base *base = event_base_new();
    struct error err;

    CHECK(mkdtemp(directory));
    struct store *store = store_open(base, &(struct store_options){directory}, &err);
    CHECK(store);
    test_turns(store, base);
    test_writes_keep_their_order_and_fail_alone(store);
    store_close(store);
    event_base_free(base);
    CHECK(nftw(directory, remove_entry, 8, FTW_DEPTH | FTW_PHYS) == 0);
    return 0;
}
