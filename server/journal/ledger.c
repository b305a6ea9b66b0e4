#include "server/journal/ledger.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"

#include <stdio.h>
#include <string.h>

struct ledger_entry *ledger_entry(const struct ledger *ledger, const char *effect_id)
{
    return map_get(&ledger->by_effect, effect_id);
}

static struct ledger_entry *add_entry(struct ledger *ledger, const char *effect_id,
                                      struct json data)
{
    struct ledger_entry *entry = xalloc(sizeof(*entry));
    char digest[DIGEST_SIZE];
    struct ledger_entry *first =
        map_get(&ledger->by_digest, json_copy(json_get(data, "digest"), digest, sizeof(digest)));

    snprintf(entry->effect_id, sizeof(entry->effect_id), "%s", effect_id);
    *array_push(ledger->entries, ledger->count) = entry;
    map_put(&ledger->by_effect, effect_id, entry);
    if (first)
        first->last_alike->next_alike = entry;
    else
        map_put(&ledger->by_digest, digest, first = entry);
    first->last_alike = entry;
    return entry;
}

int ledger_add(void *arg, const struct stored_event *event, struct error *err)
{
    struct ledger *ledger = arg;
    char effect_id[ID_SIZE];
    struct json data;

    if (json_parse_wrapped(event->data, event->data_len, &data, err) < 0)
        return error_set(err, ERR_CONFLICT, "journal_damaged", "a write's record in %s is damaged",
                         event->run);
    if (!json_get(data, "effect_id").text) {
        ledger->sub_agent_wrote = true;
        return 0;
    }
    struct ledger_entry *entry =
        ledger_entry(ledger, json_copy(json_get(data, "effect_id"), effect_id, sizeof(effect_id)));
    /* A copy stands in for a write only where the run that sent it is not here, as after an import.
     */
    if (entry && json_is(json_get(data, "source"), "journal"))
        return 0;
    if (!entry)
        entry = add_entry(ledger, effect_id, data);
    int status = choice_index(json_get(data, "status"), call_status_names);
    entry->status = status == CALL_SUCCEEDED || status == CALL_FAILED || status == CALL_UNKNOWN
                        ? (enum call_status)status
                        : CALL_SENT;
    entry->in_flight = false;
    snprintf(entry->run, sizeof(entry->run), "%s", event->run);
    buf_free(&entry->result);
    if (entry->status == CALL_SUCCEEDED)
        json_put(&entry->result, NULL, json_get(data, "result"));
    return 0;
}

void ledger_free(struct ledger *ledger)
{
    for (size_t i = 0; i < ledger->count; i++) {
        buf_free(&ledger->entries[i]->result);
        free(ledger->entries[i]);
    }
    free(ledger->entries);
    map_free(&ledger->by_effect);
    map_free(&ledger->by_digest);
    *ledger = (struct ledger){0};
}

const struct ledger_entry *ledger_match(const struct ledger *ledger, const struct record *record,
                                        const char *digest)
{
    const struct ledger_entry *open = NULL;

    for (const struct ledger_entry *entry = map_get(&ledger->by_digest, digest); entry;
         entry = entry->next_alike) {
        if (entry->status == CALL_FAILED || !record_may_reuse(record, entry->effect_id))
            continue;
        if (entry->status == CALL_SUCCEEDED)
            return entry;
        if (!open || entry->in_flight)
            open = entry;
    }
    return open;
}

int ledger_count_alike(const struct ledger *ledger, const char *digest)
{
    int count = 0;

    for (const struct ledger_entry *entry = map_get(&ledger->by_digest, digest); entry;
         entry = entry->next_alike)
        count++;
    return count;
}

bool ledger_has_others(const struct ledger *ledger, const char *run)
{
    for (size_t i = 0; i < ledger->count; i++)
        if (ledger->entries[i]->status != CALL_FAILED && strcmp(ledger->entries[i]->run, run) != 0)
            return true;
    return ledger->sub_agent_wrote;
}
