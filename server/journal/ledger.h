/* Every write that a family of runs sent or may have sent: a fold of its members' journals. */
#pragma once

#include "server/journal/record.h"

struct ledger_entry {
    char effect_id[ID_SIZE];
    char run[ID_SIZE];       /* Which sent it. */
    enum call_status status; /* CALL_SENT, CALL_UNKNOWN, CALL_SUCCEEDED or CALL_FAILED. */
    bool in_flight;          /* This process is sending it now. Set by the sender. */
    struct buf result;
    struct ledger_entry *next_alike; /* With the same target and arguments. */
    struct ledger_entry *last_alike; /* Of the first among them. */
};

/* `{0}` is an empty one. */
struct ledger {
    struct ledger_entry **entries;
    size_t count;
    struct map by_effect;
    struct map by_digest;
    bool sub_agent_wrote; /* After an import, its run and its entries may be missing. */
};

/* Takes in an event whose `in_ledger` is set; an event_visitor whose `arg` is the ledger. */
int ledger_add(void *arg, const struct stored_event *event, struct error *err);
void ledger_free(struct ledger *ledger);

struct ledger_entry *ledger_entry(const struct ledger *ledger, const char *effect_id);
/* A write with this digest that `record` may reuse: one that
 * succeeded if there is any, else one whose outcome is open, else NULL. */
const struct ledger_entry *ledger_match(const struct ledger *ledger, const struct record *record,
                                        const char *digest);
/* How many writes with this digest were sent, whatever became of them. Never falls. */
int ledger_count_alike(const struct ledger *ledger, const char *digest);
/* Whether a run other than `run` sent a write that was not refused. */
bool ledger_has_others(const struct ledger *ledger, const char *run);
