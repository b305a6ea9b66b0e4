/* Moving a data directory to PostgreSQL. The directory is locked, and never changed. Blocks. */
#pragma once

#include "server/archive/damage.h"

struct migration {
    const char *directory, *url;
    const char *scratch; /* A folder with room for the directory's database. */
    const struct key_secrets *secrets;
    struct identity_waivers waivers;
    /* At the start of each stage, and as it goes on. `total` is 0 if it is not known. */
    void (*progress)(void *arg, const char *stage, int64_t done, int64_t total);
    void *arg;

    /* What came of it. */
    bool has_begun;      /* The database holds a part, or all, of the directory. */
    bool was_finished;   /* By an earlier try, so nothing was done. */
    int64_t rows;        /* Of all tables. */
    int64_t unfit_texts; /* Damaged ones, whose bytes are kept apart. */
};

/* Reports the damage that the directory has, and copies that too. Fails with `data_damaged` if the
 * copy differs. After any failure no server can use the database, and another try goes on. */
int migration_run(struct migration *migration, struct damage_report *report, struct error *err);
