#include "server/runner/commit.h"

#include "base/mem.h"
#include "server/runner/queue.h"
#include "server/views/render.h"
#include "server/views/search_text.h"
#include "storage/index/search.h"
#include "storage/index/steps.h"
#include "storage/tables/failures.h"
#include "storage/tables/journal.h"
#include "storage/tables/ledger.h"
#include "storage/tables/runs.h"

#include <string.h>

struct commit {
    struct run_row row;
    struct buf head, state;
    struct buf request_words, outcome_words;
    char *awaited_model;
    struct step_rows *steps;
    struct ledger_rows *writes;
    struct run_result result; /* Empty unless the run has ended. */
    char id[ID_SIZE], family[ID_SIZE], kind[16];
    const struct seal_key *key; /* NULL unless the run has ended. */
    size_t count;
    struct {
        struct stored_event event;
        char hash[DIGEST_SIZE];
    } items[];
};

struct commit *commit_new(const struct record *record, int64_t after, const struct seal_key *key)
{
    size_t count = (size_t)(record->event_count - after);
    struct commit *commit = xalloc(sizeof(*commit) + count * sizeof(commit->items[0]));

    memcpy(commit->id, record->id, ID_SIZE);
    memcpy(commit->family, record->family, ID_SIZE);
    commit->count = count;
    commit->steps = step_rows_new(record, after);
    commit->writes = ledger_rows_new(record, after);
    commit->key = record_ended(record) ? key : NULL;
    for (size_t i = 0; i < count; i++) {
        struct stored_event *event = &commit->items[i].event;
        *event = record_event(record, after + 1 + (int64_t)i);
        event->run = commit->id;
        event->hash = memcpy(commit->items[i].hash, event->hash, DIGEST_SIZE);
    }
    if (after == 0) {
        render_head(&commit->head, record);
        search_text_of_request(&commit->request_words, record);
    }
    if (record_ended(record)) {
        search_text_of_outcome(&commit->outcome_words, record);
        commit->result = run_result_of(record);
    }
    if (record_in_outage(record))
        commit->awaited_model = json_strdup(json_get(record->agent, "model"));
    render_state(&commit->state, record);
    commit->row = (struct run_row){
        .id = commit->id,
        .family = commit->family,
        .kind = json_copy(record->kind, commit->kind, sizeof(commit->kind)),
        .status = run_status_names[record->status],
        .wake_at = record_wake_at(record),
        .head = json_of(&commit->head),
        .state = json_of(&commit->state),
        .awaited_model = commit->awaited_model,
        .retry_at = json_int(json_get(record->waiting, "retry_at"), 0),
        .place = queue_place_of(record),
    };
    return commit;
}

int commit_store(struct db *db, const char *project, const struct commit *commit, struct error *err)
{
    const struct run_row *row = &commit->row;
    struct seal seal;

    if ((row->head.text ? runs_insert(db, project, commit->items[0].event.at, row, err)
                        : runs_update(db, row, err)) < 0)
        return -1;
    if ((commit->request_words.len &&
         search_set_request(db, row->id, commit->request_words.data, err) < 0) ||
        (commit->outcome_words.len &&
         search_set_outcome(db, row->id, commit->outcome_words.data, err) < 0))
        return -1;
    for (size_t i = 0; i < commit->count; i++)
        if (journal_append(db, &commit->items[i].event, err) < 0)
            return -1;
    if (step_rows_store(db, row->id, commit->steps, err) < 0 ||
        ledger_rows_store(db, commit->writes, err) < 0 ||
        (*commit->result.run && failures_add_result(db, &commit->result, err) < 0))
        return -1;
    if (!commit->key)
        return 0;
    seal_sign(commit->key, row->id, commit->items[commit->count - 1].hash, &seal);
    return journal_add_seal(db, row->id, &seal, err);
}

int64_t commit_wake_at(const struct commit *commit)
{
    return commit->row.wake_at;
}

void commit_free(struct commit *commit)
{
    if (!commit)
        return;
    step_rows_free(commit->steps);
    ledger_rows_free(commit->writes);
    buf_free(&commit->head);
    buf_free(&commit->state);
    buf_free(&commit->request_words);
    buf_free(&commit->outcome_words);
    free(commit->awaited_model);
    free(commit);
}
