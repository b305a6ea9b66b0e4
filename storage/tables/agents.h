/* Each project's stored agents. A version is never changed. */
#pragma once

#include "base/json/json.h"

struct db;

/* When read, it is borrowed until the visitor returns. */
struct agent_row {
    const char *name;
    int64_t version;
    const char *author;
    int64_t at;
    struct json definition;
};

/* Returns 0 to go on, or 1 to stop. */
typedef int agent_visitor(void *arg, const struct agent_row *row);

/* Adds the name's next version, unless its latest has the same definition. */
int agents_put(struct db *db, const char *project, const struct agent_row *row, struct error *err);
/* `version` 0 is the latest. Fails with `not_found`. */
int agents_get(struct db *db, const char *project, const char *name, int64_t version,
               agent_visitor *visit, void *arg, struct error *err);
/* The latest version of each name after `after`, which may be NULL. */
int agents_list(struct db *db, const char *project, const char *after, agent_visitor *visit,
                void *arg, struct error *err);
/* Every version. */
int agents_delete(struct db *db, const char *project, const char *name, struct error *err);
