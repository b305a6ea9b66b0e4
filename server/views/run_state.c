#include "server/views/run_state.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "storage/db.h"
#include "storage/tables/ledger.h"

#include <string.h>

static bool names_a_sender(struct db *db, struct json waiting)
{
    return db_is_shared(db) && json_get(json_get(waiting, "earlier"), "may_arrive_from").text;
}

int run_state_put_wait(struct db *db, struct json waiting, struct buf *out, struct error *err)
{
    struct json earlier = json_get(waiting, "earlier");
    char family[ID_SIZE], id[ID_SIZE];

    if (!names_a_sender(db, waiting)) {
        json_put(out, "waiting", waiting);
        return 0;
    }
    int64_t sender =
        ledger_deposed_sender(db, json_copy(json_get(earlier, "family"), family, sizeof(family)),
                              json_copy(json_get(earlier, "effect_id"), id, sizeof(id)), err);
    if (sender < 0)
        return -1;
    json_open(out, "waiting", '{');
    json_put_members(out, waiting, FIELDS("earlier"));
    json_open(out, "earlier", '{');
    json_put_members(out, earlier, FIELDS("may_arrive_from"));
    /* Two servers may have been deposed while sending it, and the later may stop first. */
    json_put_int(out, "may_arrive_from",
                 sender ?: json_int(json_get(earlier, "may_arrive_from"), 0));
    json_put_bool(out, "sender_stopped", !sender);
    json_close(out, '}');
    json_close(out, '}');
    return 0;
}

int run_state_put(struct db *db, const struct run_row *row, struct buf *out, struct error *err)
{
    struct json waiting =
        strcmp(row->status, "waiting") == 0 ? json_get(row->state, "waiting") : (struct json){0};

    if (!names_a_sender(db, waiting)) {
        json_splice(out, row->state);
        return 0;
    }
    json_put_members(out, row->state, FIELDS("waiting"));
    return run_state_put_wait(db, waiting, out, err);
}
