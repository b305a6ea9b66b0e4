/* Statements in each database's words. SQLite's own parser says how parameters are numbered. */
#include "base/mem.h"
#include "storage/db.h"
#include "storage/drivers/dialect.h"
#include "tests/unit/check.h"

#include <sqlite3.h>

static sqlite3 *handle;

static void test_example(void)
{
    const char *sql = "SELECT '?''?', \"?\", ?3, ? " DIALECT("+ ?9", "LIMIT?") " -- ?\n/* ? */?1";
    int count;
    scoped_free char *sqlite = dialect_sqlite(sql), *postgres = dialect_postgres(sql, &count);

    CHECK_STR(sqlite, "SELECT '?''?', \"?\", ?3, ? + ?9 -- ?\n/* ? */?1");
    CHECK_STR(postgres, "SELECT '?''?', \"?\",  $3 ,  $4  LIMIT $5  -- ?\n/* ? */ $1 ");
    CHECK(count == 5);
}

static void add_column(struct buf *out, uint64_t *seed)
{
    static const char *const columns[] = {
        "?",       "?",          "'?'",         "'it''s ?1'",      "''",       "'\"?'",
        "'--'||?", "'/*'||?",    "? /* ?' */",  "? -- ?2 '\n",     "?-?",      "?/?",
        "'é?'",    "1 AS \"?\"", "? AS \"'?\"", "? AS \"a\"\"?\"", "(?)*(? )",
    };

    if (draw(seed, 4))
        buf_printf(out, ", %s", columns[draw(seed, countof(columns))]);
    else
        buf_printf(out, ", ?%u", 1 + draw(seed, 30));
}

/* The statement's row, when each parameter is bound to its own number. SQLite takes $N for a name.
 * `highest` gets the highest of those numbers. */
static char *evaluate(const char *sql, int *highest)
{
    struct buf row = {0};
    sqlite3_stmt *stmt;

    CHECK(sqlite3_prepare_v2(handle, sql, -1, &stmt, NULL) == SQLITE_OK);
    *highest = 0;
    for (int i = 1; i <= sqlite3_bind_parameter_count(stmt); i++) {
        const char *name = sqlite3_bind_parameter_name(stmt, i);
        int number = name && *name == '$' ? (int)strtol(name + 1, NULL, 10) : i;
        sqlite3_bind_int(stmt, i, number);
        *highest = number > *highest ? number : *highest;
    }
    CHECK(sqlite3_step(stmt) == SQLITE_ROW);
    for (int i = 0; i < sqlite3_column_count(stmt); i++)
        buf_printf(&row, "%s|", sqlite3_column_text(stmt, i));
    sqlite3_finalize(stmt);
    return buf_take(&row);
}

static void test_seed(uint64_t seed)
{
    scoped_buf struct buf both = {0}, sqlite = {0}, postgres = {0};
    int count, wanted_count, got_count;

    buf_puts(&both, "SELECT 0");
    buf_puts(&sqlite, both.data);
    buf_puts(&postgres, both.data);
    for (uint32_t left = draw(&seed, 12); left; left--) {
        scoped_buf struct buf first = {0}, second = {0};
        bool differ = draw(&seed, 3) == 0;
        add_column(&first, &seed);
        if (differ && draw(&seed, 4))
            add_column(&second, &seed);
        buf_printf(&both, differ ? DIALECT("%s", "%s") : "%s%s", first.data, buf_str(&second));
        buf_puts(&sqlite, first.data);
        buf_puts(&postgres, buf_str(differ ? &second : &first));
    }
    scoped_free char *for_sqlite = dialect_sqlite(both.data);
    CHECK_STR(for_sqlite, sqlite.data);
    scoped_free char *translated = dialect_postgres(both.data, &count);
    scoped_free char *wanted = evaluate(postgres.data, &wanted_count);
    scoped_free char *got = evaluate(translated, &got_count);
    CHECK_STR(got, wanted);
    CHECK(count == wanted_count && count == got_count);
}

int main(void)
{
    CHECK(sqlite3_open(":memory:", &handle) == SQLITE_OK);
    test_example();
    for (uint64_t seed = 0; seed < 3000; seed++)
        test_seed(seed);
    sqlite3_close(handle);
    return 0;
}
