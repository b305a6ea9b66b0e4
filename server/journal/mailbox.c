#include "server/journal/mailbox.h"

#include "base/mem.h"

struct signal_queue {
    struct mail *unread; /* All before it have been taken. NULL if all have. */
    struct mail *last;
};

void mailbox_free(struct mailbox *mailbox)
{
    for (int i = 0; i < mailbox->signal_count; i++)
        free(mailbox->signals[i]);
    for (int i = 0; i < mailbox->message_count; i++)
        free(mailbox->messages[i]);
    free(mailbox->signals);
    free(mailbox->messages);
    map_free_with_values(&mailbox->queues);
    map_free(&mailbox->keys);
}

static struct signal_queue *queue_of(const struct mailbox *mailbox, struct json name)
{
    scoped_free char *text = json_strdup(name);

    return text ? map_get(&mailbox->queues, text) : NULL;
}

const struct mail *mailbox_next_signal(const struct mailbox *mailbox, struct json name)
{
    const struct signal_queue *queue = queue_of(mailbox, name);

    return queue ? queue->unread : NULL;
}

bool mailbox_has_untold(const struct mailbox *mailbox)
{
    return mailbox->told < mailbox->message_count;
}

static struct mail *mail_new(struct mailbox *mailbox, struct json data, int number, int64_t seq,
                             int64_t at)
{
    struct mail *mail = xnew(struct mail, data, number, seq, at,
                             (int)(json_int(json_get(data, "taken_by"), 0) & 0xFFFF));
    scoped_free char *key = json_strdup(json_get(data, "key"));

    if (key)
        map_put(&mailbox->keys, key, mail);
    mailbox->bytes += data.len;
    return mail;
}

static void skip_taken(struct signal_queue *queue)
{
    while (queue->unread && queue->unread->step)
        queue->unread = queue->unread->next;
}

bool mailbox_add_signal(struct mailbox *mailbox, struct json data, int64_t seq, int64_t at)
{
    scoped_free char *name = json_strdup(json_get(data, "name"));

    if (!name)
        return false;
    struct mail *signal = mail_new(mailbox, data, mailbox->signal_count + 1, seq, at);
    struct signal_queue *queue = map_get(&mailbox->queues, name);
    *array_push(mailbox->signals, mailbox->signal_count) = signal;
    if (queue)
        queue->last->next = signal;
    else
        map_put(&mailbox->queues, name, queue = xalloc(sizeof(*queue)));
    queue->last = signal;
    queue->unread = queue->unread ?: signal;
    skip_taken(queue);
    return true;
}

bool mailbox_add_message(struct mailbox *mailbox, struct json data, int64_t seq, int64_t at)
{
    if (json_type(json_get(data, "text")) != JSON_STRING)
        return false;
    struct mail *message = mail_new(mailbox, data, mailbox->message_count + 1, seq, at);
    *array_push(mailbox->messages, mailbox->message_count) = message;
    if (message->step)
        mailbox->told = mailbox->message_count;
    else if (json_true(json_get(data, "interrupt")))
        mailbox->interrupt = message;
    return true;
}

bool mailbox_take_signal(struct mailbox *mailbox, int64_t number, int step)
{
    if (number < 1 || number > mailbox->signal_count || mailbox->signals[number - 1]->step)
        return false;
    struct mail *signal = mailbox->signals[number - 1];
    signal->step = step;
    skip_taken(queue_of(mailbox, json_get(signal->data, "name")));
    return true;
}

void mailbox_give_back(struct mailbox *mailbox, int step)
{
    for (int i = 0; i < mailbox->signal_count; i++) {
        struct mail *signal = mailbox->signals[i];
        if (signal->step != step)
            continue;
        struct signal_queue *queue = queue_of(mailbox, json_get(signal->data, "name"));
        signal->step = 0;
        if (!queue->unread || signal->number < queue->unread->number)
            queue->unread = signal;
    }
}

bool mailbox_tell(struct mailbox *mailbox, int64_t through, int step)
{
    if (through > mailbox->message_count)
        return false;
    while (mailbox->told < through)
        mailbox->messages[mailbox->told++]->step = step;
    if (mailbox->interrupt && mailbox->interrupt->step)
        mailbox->interrupt = NULL;
    return true;
}
