/* Taking in signals and messages, and passing the messages on to the model. */
#include "server/machine/internal.h"

#include "base/json/fields.h"
#include "base/mem.h"
#include "server/agent/briefing.h"

#include <string.h>

#define MAX_MAIL 10000
#define MAX_MAIL_BYTES (32 * MIB)
#define MAX_MESSAGE (64 * KIB)
/* The model is told these all at once, and the run lists them. */
#define MAX_UNTOLD 100
#define MAX_UNTOLD_BYTES (256 * KIB)

/* Of a request that has a key. It is the same one even if its members come in another order. */
static const char *digest_request(struct json body, const struct sender *sender,
                                  char digest[DIGEST_SIZE])
{
    scoped_buf struct buf canonical = {0};

    /* A service that tries again may well send another time stamp. */
    if (!sender->key || sender->is_callback)
        return NULL;
    if (json_canonical(&canonical, body, IGNORE_ERROR) == 0)
        body = json_of(&canonical);
    sha256_hex(body.text, body.len, digest);
    return digest;
}

/* Returns 1 for a request that is new, 0 for one that has been taken before, or -1. */
static int admit(const struct record *record, struct json body, const struct sender *sender,
                 const char *digest, struct error *err)
{
    const struct mailbox *mailbox = &record->mailbox;
    const struct mail *earlier = sender->key ? map_get(&mailbox->keys, sender->key) : NULL;
    /* Whoever has a callback URL must not be able to keep other mail out. */
    int share = sender->is_callback ? 2 : 1;

    if (earlier && digest && !json_is(json_get(earlier->data, "request"), digest))
        return error_set(err, ERR_UNPROCESSABLE, "idempotency_key_reused",
                         "this Idempotency-Key was used for a different request");
    if (earlier)
        return 0;
    if (record_ended(record) || record->stopping.text)
        return error_set(err, ERR_CONFLICT, "run_ended", "the run has ended, or is about to");
    if (mailbox->signal_count + mailbox->message_count >= MAX_MAIL / share ||
        mailbox->bytes + body.len > MAX_MAIL_BYTES / (size_t)share)
        return error_set(err, ERR_CONFLICT, "mailbox_full",
                         "the run takes no more than %d signals and messages, or %zu MiB of them",
                         MAX_MAIL / share, MAX_MAIL_BYTES / MIB / (size_t)share);
    return 1;
}

/* The time since its last event was not the run's, since the server has been down. */
static bool is_recovering(const struct machine *machine)
{
    return machine->record->status == RUN_RUNNING && !machine->record->parked && !machine->active;
}

static int conclude(struct machine *machine, bool recorded, struct error *err)
{
    machine_advance(machine);
    return recorded ? 0 : error_set(err, ERR_INTERNAL, "internal_error", "%s", machine->fault);
}

static int check_signal(const struct record *record, struct json body, struct error *err)
{
    scoped_free char *name = NULL;
    size_t characters = 0;

    if (fields_check(body, "", FIELDS("name", "value"), err) < 0 ||
        field_require(body, "", "name", err) < 0 || field_str(body, "", "name", &name, err) < 0)
        return -1;
    for (const char *at = name; *at; at++)
        characters += (*at & 0xC0) != 0x80;
    if (!characters || characters > MAX_SIGNAL_NAME)
        return error_field(err, "invalid_field", "", "name", "expected 1 to %d characters",
                           MAX_SIGNAL_NAME);
    if (json_present(record->replay) || record->trial.text)
        return error_set(err, ERR_CONFLICT, "takes_no_signals",
                         "a replay or a trial has its original's signals, and takes no others");
    if (!tools_have_kind(record->tools, TOOL_KIND_SIGNAL))
        return error_set(err, ERR_CONFLICT, "takes_no_signals",
                         "the run is not granted wait_for_signal, so it would never read one");
    return 0;
}

int machine_take_signal(struct machine *machine, struct json body, const struct sender *sender,
                        struct error *err)
{
    struct json value = json_get(body, "value");
    char digest[DIGEST_SIZE];

    if (check_signal(machine->record, body, err) < 0)
        return -1;
    const char *request = digest_request(body, sender, digest);
    int is_new = admit(machine->record, body, sender, request, err);
    if (is_new <= 0)
        return is_new;
    /* The code would take null for a timeout. */
    return conclude(machine,
                    EMIT(machine, EVENT_SIGNAL_RECEIVED, .author.str = sender->author,
                         .key.str = sender->key, .request.str = request,
                         .recovering = is_recovering(machine), .name.json = json_get(body, "name"),
                         .value = json_present(value) ? value : JSON_LITERAL("true")),
                    err);
}

static int check_message(const struct record *record, struct json body, struct error *err)
{
    scoped_free char *text = NULL;
    bool interrupt = false;

    if (fields_check(body, "", FIELDS("text", "interrupt"), err) < 0 ||
        field_require(body, "", "text", err) < 0 || field_str(body, "", "text", &text, err) < 0 ||
        field_bool(body, "", "interrupt", &interrupt, err) < 0)
        return -1;
    if (!text[strspn(text, " \t\r\n")])
        return error_field(err, "invalid_field", "", "text", "is empty");
    if (strlen(text) > MAX_MESSAGE)
        return error_field(err, "invalid_field", "", "text", "is longer than %zu KiB",
                           MAX_MESSAGE / KIB);
    if (json_present(record->script) || json_present(record->replay))
        return error_set(err, ERR_CONFLICT, "takes_no_messages",
                         "the run asks no model, so there is nobody to read a message");
    return 0;
}

static int check_untold(const struct mailbox *mailbox, struct json body, struct error *err)
{
    size_t bytes = json_get(body, "text").len;

    for (int i = mailbox->told; i < mailbox->message_count; i++)
        bytes += json_get(mailbox->messages[i]->data, "text").len;
    if (mailbox->message_count - mailbox->told < MAX_UNTOLD && bytes <= MAX_UNTOLD_BYTES)
        return 0;
    return error_set(err, ERR_CONFLICT, "mailbox_full",
                     "a run holds at most %d unread messages, or %zu KiB of them", MAX_UNTOLD,
                     MAX_UNTOLD_BYTES / KIB);
}

int machine_take_message(struct machine *machine, struct json body, const struct sender *sender,
                         struct error *err)
{
    char digest[DIGEST_SIZE];

    if (check_message(machine->record, body, err) < 0)
        return -1;
    const char *request = digest_request(body, sender, digest);
    int is_new = admit(machine->record, body, sender, request, err);
    if (is_new <= 0)
        return is_new;
    if (check_untold(&machine->record->mailbox, body, err) < 0)
        return -1;
    return conclude(machine,
                    EMIT(machine, EVENT_MESSAGE_RECEIVED, .author.str = sender->author,
                         .key.str = sender->key, .request.str = request,
                         .recovering = is_recovering(machine),
                         .interrupt = json_true(json_get(body, "interrupt")),
                         .text.json = json_get(body, "text")),
                    err);
}

void machine_list_interrupts(const struct machine *machine, struct buf *out)
{
    const struct mailbox *mailbox = &machine->record->mailbox;

    json_open(out, NULL, '[');
    for (int i = mailbox->told; i < mailbox->message_count; i++) {
        const struct mail *message = mailbox->messages[i];
        /* Another may yet be lost in a crash, and its number given again. */
        if (!json_true(json_get(message->data, "interrupt")) ||
            message->seq > machine->parts.durable)
            continue;
        json_open(out, NULL, '{');
        json_put_int(out, "number", message->number);
        json_put_optional(out, "author", json_get(message->data, "author"));
        json_open(out, "body", '{');
        json_put(out, "text", json_get(message->data, "text"));
        json_put_bool(out, "interrupt", true);
        json_close(out, '}');
        json_close(out, '}');
    }
    json_close(out, ']');
}

/* One that it cannot take is still there for its parent's model. */
void machine_take_interrupts(struct machine *machine, struct json interrupts)
{
    json_each (item, interrupts) {
        scoped_free char *author = json_strdup(json_get(item, "author"));
        struct json number = json_get(item, "number");
        char key[DIGEST_SIZE];

        sha256_hex2("parent", sizeof("parent"), number.text, number.len, key);
        machine_take_message(machine, json_get(item, "body"), &(struct sender){author, key},
                             IGNORE_ERROR);
    }
}

bool mail_tell_model(struct machine *machine)
{
    const struct mailbox *mailbox = &machine->record->mailbox;
    scoped_buf struct buf text = {0};

    for (int i = mailbox->told; i < mailbox->message_count; i++) {
        buf_puts(&text, text.len ? "\n\n" : "");
        briefing_message(&text, json_get(mailbox->messages[i]->data, "text"));
    }
    return !text.len || steps_tell_before_next(machine, text.data, mailbox->message_count);
}
