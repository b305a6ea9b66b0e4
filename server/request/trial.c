#include "server/request/trial.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "storage/tables/journal.h"
#include "storage/tables/runs.h"

#include <string.h>

#define MAX_RECORDING (256 * MIB)

bool trial_is_asked(struct json body)
{
    return json_true(json_get(body, "trial"));
}

int trial_check_request(const struct record *source, struct json body, struct error *err)
{
    struct json writes = json_get(body, "writes");
    bool asked = false;

    if (field_bool(body, "", "trial", &asked, err) < 0)
        return -1;
    if (asked && json_present(writes) && !json_is(writes, "deny"))
        return error_field(err, "invalid_field", "", "writes", "a trial sends no write");
    if (asked && record_interactive(source))
        return error_field(err, "invalid_field", "", "trial",
                           "an interactive run's steps come from its caller, so it has no trial");
    return 0;
}

void trial_put(struct buf *data, const char *original, int from_step)
{
    json_open(data, "trial", '{');
    json_put_str(data, "of", original);
    json_put_int(data, "from_step", from_step);
    json_close(data, '}');
}

void trial_put_for_sub_agent(struct buf *data, const struct record *parent, const struct call *call)
{
    char original[ID_SIZE] = "";

    if (!parent->trial.text)
        return;
    for (const struct journal_event *event = parent->events + call->request_seq;
         event < parent->events + parent->event_count; event++)
        if (event->type == EVENT_CALL_DELEGATED && event->call == call->number)
            json_copy(json_get(event->data, "original"), original, sizeof(original));
    /* A sub-agent that is new may do what its parent did before. */
    if (*original)
        trial_put(data, original, 1);
    else
        json_put(data, "trial", parent->trial);
}

/* An imported journal can name any run, so only those of the family are read. */
static int add_run(struct db *db, const char *family, const char *run, int64_t from_step, bool lean,
                   struct recording *recording, struct error *err)
{
    struct run_brief brief;

    if (runs_brief(db, run, &brief, err) < 0)
        return err->kind == ERR_NOT_FOUND ? 0 : -1;
    if (strcmp(brief.family, family) != 0)
        return 0;
    struct record *record = (lean ? journal_load_lean : journal_load)(db, run, err);
    if (!record)
        return -1;
    recording_add_run(recording, record, from_step);
    if (recording->bytes <= MAX_RECORDING)
        return 0;
    return error_set(err, ERR_TOO_LARGE, "too_large",
                     "a trial reads at most %zu MiB of a run and its sub-agents",
                     MAX_RECORDING / MIB);
}

int trial_load(struct db *db, const char *family, const char *run, int64_t from_step, bool lean,
               struct recording *recording, struct error *err)
{
    scoped_map struct map seen = {0};

    map_count_up(&seen, run);
    if (add_run(db, family, run, from_step, lean, recording, err) < 0)
        return -1;
    for (int i = 0; i < recording->call_count; i++) {
        const char *below = recording->calls[i]->call->sub_agent;
        if (*below && map_count_up(&seen, below) == 1 &&
            add_run(db, family, below, 1, lean, recording, err) < 0)
            return -1;
    }
    return 0;
}

int trial_load_original(struct db *db, const char *family, struct json trial, bool lean,
                        struct recording *recording, struct error *err)
{
    char run[ID_SIZE];

    return trial_load(db, family, json_copy(json_get(trial, "of"), run, sizeof(run)),
                      json_int(json_get(trial, "from_step"), 1), lean, recording, err);
}
