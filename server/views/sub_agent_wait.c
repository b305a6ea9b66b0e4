#include "server/views/sub_agent_wait.h"

#include "base/json/write.h"
#include "server/journal/record.h"
#include "server/views/run_state.h"
#include "storage/tables/journal.h"

#include <string.h>

struct wait_search {
    struct db *db;
    const struct run_row *ancestor;
    struct buf found;
    enum wait_need need; /* Of that one. A decision goes before a signal. */
};

static int consider(void *arg, const struct run_row *row, struct error *err)
{
    struct wait_search *search = arg;
    struct json waiting = json_get(row->state, "waiting");
    enum wait_need need = wait_need_of(json_get(waiting, "reason"));
    char parent[ID_SIZE], run[ID_SIZE];

    if (need > search->need)
        return 0;
    json_copy(json_get(row->head, "parent"), parent, sizeof(parent));
    while (*parent && strcmp(parent, search->ancestor->id) != 0) {
        memcpy(run, parent, sizeof(run));
        if (runs_parent(search->db, run, parent, err) < 0)
            return -1;
    }
    if (!*parent)
        return 0;
    search->need = need;
    buf_truncate(&search->found, 0);
    json_open(&search->found, NULL, '{');
    json_put_str(&search->found, "run", row->id);
    json_put(&search->found, "agent", json_get(json_get(row->head, "agent"), "name"));
    int status = run_state_put_wait(search->db, waiting, &search->found, err);
    json_close(&search->found, '}');
    return status;
}

int sub_agent_wait_put(struct db *db, const struct run_row *row, struct buf *out, struct error *err)
{
    const struct run_filter filter = {
        .project = row->project, .family = row->family, .status = "waiting", .kind = "child"};
    struct wait_search search = {db, row, .need = NEEDS_SIGNAL};

    /* A parent whose other threads need a slot is queued. */
    if ((strcmp(row->status, "running") != 0 && strcmp(row->status, "queued") != 0) ||
        !json_at(json_get(json_get(row->head, "agent"), "agents"), 0).text)
        return 0;
    int status = runs_list(db, &filter, consider, &search, err);
    /* A run that is stopping is about to cancel its sub-agents. */
    if (status == 0 && search.found.len &&
        (status = journal_has_event(db, row->id, "run.stopping", err)) == 0)
        json_put(out, "sub_agent_waiting", json_of(&search.found));
    buf_free(&search.found);
    return status < 0 ? -1 : 0;
}
