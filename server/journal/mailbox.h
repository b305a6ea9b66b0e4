/* The signals and messages that have been sent to a run, and which of them it has had. This is a
 * part of its record, and changes only in the fold. No I/O. */
#pragma once

#include "base/json/json.h"
#include "base/map.h"

/* A signal or a message. */
struct mail {
    struct json data; /* Of its event. */
    int number;       /* Among the run's signals, or its messages; from 1. */
    int64_t seq, at;
    int step; /* That took the signal, or before which the model was told the message; or 0. */
    struct mail *next; /* The next signal of that name. */
};

/* `{0}` is empty. The lists are in the order of arrival. */
struct mailbox {
    struct mail **signals, **messages;
    int signal_count, message_count;
    int told;                     /* The model has been told the first so many messages. */
    const struct mail *interrupt; /* The last of the others that interrupts; or NULL. */
    size_t bytes;
    struct map queues; /* Of signals, by name. */
    struct map keys;   /* Each `struct mail` that has one. */
};

void mailbox_free(struct mailbox *mailbox);

/* The oldest signal of that name, a string, that no step has taken; or NULL. */
const struct mail *mailbox_next_signal(const struct mailbox *mailbox, struct json name);
bool mailbox_has_untold(const struct mailbox *mailbox);

/* For the fold. Those that return false have changed nothing. */
bool mailbox_add_signal(struct mailbox *mailbox, struct json data, int64_t seq, int64_t at);
bool mailbox_add_message(struct mailbox *mailbox, struct json data, int64_t seq, int64_t at);
bool mailbox_take_signal(struct mailbox *mailbox, int64_t number, int step);
void mailbox_give_back(struct mailbox *mailbox, int step);
bool mailbox_tell(struct mailbox *mailbox, int64_t through, int step);
