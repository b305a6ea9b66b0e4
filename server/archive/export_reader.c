#include "server/archive/export_reader.h"

#include "base/base64.h"
#include "base/json/fields.h"
#include "server/archive/export.h"
#include "server/journal/event_schema.h"
#include "server/journal/seal.h"
#include "server/journal/turns.h"

#include <inttypes.h>
#include <string.h>

#define MAX_HEADER (4 * KIB)
/* Above the journal's own limit, which a run's last events may overstep. */
#define MAX_EVENT_BYTES (384 * MIB)
#define MAX_OTHER_LINE (2 * MIB)
#define MAX_SEALS 64

#define invalid(err, ...) error_set(err, ERR_INVALID, "invalid_export", __VA_ARGS__)

struct export_reader {
    const struct blobs *blobs;
    struct buf line;
    int64_t line_number;
    size_t event_bytes;
    char run[ID_SIZE];     /* The header's; "" before that. */
    struct record *record; /* Of the turn at hand; NULL before the first. */
    bool wants_turn;
    struct map turns; /* The ids so far. */
    turn_visitor *visit;
    void *arg;
    struct verification found;
    struct blob_draft **drafts; /* In the order of `found.blobs`. */
    size_t draft_count, blobs_read;
    int64_t offset;
};

struct export_reader *export_reader_new(const struct blobs *blobs)
{
    return xnew(struct export_reader, .blobs = blobs, .line_number = 1);
}

void export_reader_free(struct export_reader *reader)
{
    for (size_t i = 0; i < reader->draft_count; i++)
        blob_draft_free(reader->drafts[i]);
    free(reader->drafts);
    verification_free(&reader->found);
    record_free(reader->record);
    map_free(&reader->turns);
    buf_free(&reader->line);
    free(reader);
}

void export_reader_on_turn(struct export_reader *reader, turn_visitor *visit, void *arg)
{
    reader->visit = visit;
    reader->arg = arg;
}

static bool is_at_own_run(const struct export_reader *reader)
{
    return reader->record && strcmp(reader->record->id, reader->run) == 0;
}

static bool wants_event(const struct export_reader *reader)
{
    return reader->record && !record_ended(reader->record);
}

static int foreign(struct error *err)
{
    return invalid(err, "this is not a Reprise export, which is UTF-8 with one JSON object a line "
                        "and starts with {\"format\":\"" EXPORT_FORMAT "\"");
}

static int too_new(const char *what, int64_t version, int known, struct error *err)
{
    return error_set(err, ERR_INVALID, "export_too_new",
                     "the %s has version %" PRId64 ", from a newer Reprise; this one reads up to "
                     "version %d. Upgrade Reprise",
                     what, version, known);
}

static int read_header(struct export_reader *reader, struct json line, struct error *err)
{
    int64_t version = json_int(json_get(line, "version"), 0);
    char run[ID_SIZE] = "";

    if (!json_is(json_get(line, "format"), EXPORT_FORMAT))
        return foreign(err);
    if (version > EXPORT_VERSION)
        return too_new("export", version, EXPORT_VERSION, err);
    if (fields_check(line, "", FIELDS("format", "version", "run"), err) < 0)
        return -1;
    if (version < 1 || !id_valid("run", json_copy(json_get(line, "run"), run, sizeof(run))))
        return invalid(err, "the header needs a version and a run's id");
    memcpy(reader->run, run, ID_SIZE);
    reader->wants_turn = version > 1;
    reader->record = reader->wants_turn ? NULL : record_new(run);
    return 0;
}

static int read_turn(struct export_reader *reader, struct json line, struct error *err)
{
    char run[ID_SIZE];

    if (!id_valid("run", json_copy(json_get(line, "turn"), run, sizeof(run))) ||
        map_count_up(&reader->turns, run) > 1)
        return invalid(
            err, "expected the id of the next turn; lines were removed, repeated or reordered");
    if (fields_check(line, "", FIELDS("turn"), err) < 0)
        return -1;
    reader->wants_turn = false;
    reader->record = turn_after(reader->record, run, err);
    return reader->record ? 0 : -1;
}

static int restore_event(struct export_reader *reader, const struct stored_event *event,
                         struct error *err)
{
    /* A newer version states the format of each event that it adds. */
    if (record_restore(reader->record, event, err) < 0)
        return error_is_too_new(err)
                   ? event_damaged(event->run, event->seq, "has a type that no version writes", err)
                   : -1;
    const struct journal_event *last = &reader->record->events[event->seq - 1];
    int format = event_format(last->type, last->data);
    if (format <= format_in_use())
        return 0;
    return error_set(err, ERR_INVALID, "export_too_new",
                     "the journal has format %d, which not every server of this database reads "
                     "yet. Upgrade them all first",
                     format);
}

static int read_event(struct export_reader *reader, struct json line, struct error *err)
{
    struct verification *found = &reader->found;
    struct json data = json_get(line, "data");
    char type[64], hash[DIGEST_SIZE + 1];
    const struct stored_event event = {
        .run = reader->record->id,
        .seq = json_int(json_get(line, "seq"), 0),
        .type = json_copy(json_get(line, "type"), type, sizeof(type)),
        .at = json_int(json_get(line, "at"), -1),
        .hash = json_copy(json_get(line, "hash"), hash, sizeof(hash)),
        .data = data.text ? data.text : "",
        .data_len = data.len,
    };

    if (event.seq != found->events + 1)
        return invalid(err, "expected event %" PRId64 "; lines were removed, repeated or reordered",
                       found->events + 1);
    int64_t format = format_stated(data);
    if (format > NEWEST_FORMAT)
        return too_new("journal", format, NEWEST_FORMAT, err);
    struct json named = event.seq == 1 ? json_get(data, "earlier_turn") : (struct json){0};
    if (json_present(named) && !json_is(json_get(named, "head"), reader->record->earlier.head))
        return invalid(err, "%s goes on from a turn that does not come just before it in the file",
                       event.run);
    if (fields_check(line, "", FIELDS("seq", "type", "at", "hash", "data"), err) < 0 ||
        restore_event(reader, &event, err) < 0 ||
        event_schema_check_last(reader->record, err) < 0 ||
        run_blobs_add(&found->blobs, &event, err) < 0)
        return -1;
    reader->event_bytes += line.len;
    found->events++;
    memcpy(found->head, hash, sizeof(found->head));
    return 0;
}

static int read_blob_piece(struct export_reader *reader, struct json line, struct error *err)
{
    const struct blob *wanted = &reader->found.blobs.items[reader->blobs_read]->blob;
    scoped_buf struct buf text = {0};
    struct blob got;

    if (!json_is(json_get(line, "blob"), wanted->digest) ||
        json_int(json_get(line, "offset"), -1) != reader->offset)
        return invalid(err,
                       "expected the file %s from byte %" PRId64
                       "; lines were removed, repeated or reordered",
                       wanted->digest, reader->offset);
    if (fields_check(line, "", FIELDS("blob", "offset", "base64"), err) < 0)
        return -1;
    json_decode(json_get(line, "base64"), &text);
    scoped_buf struct buf bytes = {0};
    if (!base64_decode(&bytes, buf_str(&text), text.len) ||
        (int64_t)bytes.len > wanted->size - reader->offset)
        return invalid(err, "this piece of the file %s is not base64, or goes past the file's size",
                       wanted->digest);
    if (reader->draft_count == reader->blobs_read)
        *array_push(reader->drafts, reader->draft_count) = blob_draft_new(reader->blobs);
    struct blob_draft *draft = reader->drafts[reader->blobs_read];
    if (blob_draft_add(draft, buf_str(&bytes), bytes.len, err) < 0)
        return -1;
    reader->offset += (int64_t)bytes.len;
    if (reader->offset < wanted->size)
        return 0;
    if (blob_draft_end(draft, &got, err) < 0)
        return -1;
    if (strcmp(got.digest, wanted->digest) != 0)
        return invalid(err, "the file %s does not match its digest, so it was changed",
                       wanted->digest);
    reader->offset = 0;
    reader->blobs_read++;
    return 0;
}

static bool read_hex(struct json value, char *out, size_t size)
{
    return strspn(json_copy(value, out, size), "0123456789abcdef") == size - 1 &&
           json_is(value, out);
}

static int read_trailer(struct export_reader *reader, struct json line, struct error *err)
{
    struct verification *found = &reader->found;
    struct json seals = json_get(line, "seals");

    if (json_type(seals) != JSON_ARRAY || !json_count(seals) || json_count(seals) > MAX_SEALS)
        return invalid(err, "expected the last line, with from 1 to %d seals", MAX_SEALS);
    if (fields_check(line, "", FIELDS("events", "head", "seals"), err) < 0)
        return -1;
    if (json_int(json_get(line, "events"), 0) != found->events ||
        !json_is(json_get(line, "head"), found->head))
        return invalid(err, "the last line is for other events, so the journal was rewritten");
    json_each (item, seals) {
        struct seal seal;
        if (fields_check(item, "seals", FIELDS("public_key", "signature"), err) < 0)
            return -1;
        if (!read_hex(json_get(item, "public_key"), seal.public_key, sizeof(seal.public_key)) ||
            !read_hex(json_get(item, "signature"), seal.signature, sizeof(seal.signature)) ||
            !seal_valid(&seal, reader->record->id, found->head))
            return invalid(err, "a seal does not sign the last event, so one of them was changed");
        *array_push(found->seals, found->seal_count) = seal;
    }
    found->sealed = true;
    if (reader->visit)
        reader->visit(reader->arg, reader->record, found);
    reader->wants_turn = !is_at_own_run(reader);
    if (reader->wants_turn)
        verification_next_turn(found);
    return 0;
}

static int read_line(struct export_reader *reader, bool is_whole, struct error *err)
{
    const struct buf *text = &reader->line;
    struct json line;

    if (strspn(buf_str(text), " \t\r") == text->len)
        return 0;
    if (reader->found.sealed)
        return invalid(err, "there is more after the seals; an export holds one run");
    if (json_parse_wrapped(text->data, text->len, &line, err) < 0) {
        if (!*reader->run)
            return foreign(err);
        return is_whole ? invalid(err, "this line is not one JSON object, so it was changed")
                        : invalid(err, "the file ends within a line, so it was cut short");
    }
    if (!*reader->run)
        return read_header(reader, line, err);
    if (reader->wants_turn)
        return read_turn(reader, line, err);
    if (wants_event(reader) && json_get(line, "seals").text)
        return invalid(err, "the events stop before the run has ended");
    if (wants_event(reader))
        return read_event(reader, line, err);
    if (reader->blobs_read < reader->found.blobs.count)
        return read_blob_piece(reader, line, err);
    return read_trailer(reader, line, err);
}

/* Makes any fault in the file an error about this line. The machine's own faults stay as they are.
 */
static int refuse(struct export_reader *reader, struct error *err)
{
    struct verification *found = &reader->found;
    bool keeps_code = err->kind == ERR_TOO_LARGE || strcmp(err->code, "export_too_new") == 0;

    if (error_is_ours(err))
        return -1;
    error_set(err, keeps_code ? err->kind : ERR_INVALID, keeps_code ? err->code : "invalid_export",
              "line %" PRId64 ": %s", reader->line_number, err->message);
    found->problem = *err;
    if (!is_at_own_run(reader)) {
        verification_next_turn(found);
        return -1;
    }
    /* A refused event has been added to the record, and may have ended it. */
    if (wants_event(reader) || reader->record->event_count > found->events)
        found->first_bad_event = found->events + 1;
    else if (reader->blobs_read < found->blobs.count)
        found->first_bad_event = found->blobs.items[reader->blobs_read]->seq;
    return -1;
}

static int check_length(const struct export_reader *reader, size_t len, struct error *err)
{
    if (!*reader->run)
        return len > MAX_HEADER ? foreign(err) : 0;
    if (wants_event(reader) && reader->event_bytes + len > MAX_EVENT_BYTES)
        return error_set(err, ERR_TOO_LARGE, "too_large", "the events are larger than %zu MiB",
                         MAX_EVENT_BYTES / MIB);
    if (!wants_event(reader) && len > MAX_OTHER_LINE)
        return error_set(err, ERR_TOO_LARGE, "too_large", "the line is longer than %zu MiB",
                         MAX_OTHER_LINE / MIB);
    return 0;
}

int export_reader_feed(struct export_reader *reader, const char *bytes, size_t len,
                       struct error *err)
{
    for (const char *end = bytes + len; bytes < end;) {
        const char *newline = memchr(bytes, '\n', (size_t)(end - bytes));
        size_t part = (size_t)((newline ? newline : end) - bytes);
        if (check_length(reader, reader->line.len + part, err) < 0)
            return refuse(reader, err);
        buf_add(&reader->line, bytes, part);
        if (!newline)
            break;
        if (read_line(reader, true, err) < 0)
            return refuse(reader, err);
        buf_truncate(&reader->line, 0);
        reader->line_number++;
        bytes = newline + 1;
    }
    return 0;
}

int export_reader_end(struct export_reader *reader, struct error *err)
{
    if (read_line(reader, false, err) < 0)
        return refuse(reader, err);
    buf_free(&reader->line);
    if (reader->found.sealed)
        return 0;
    invalid(err, "%s",
            *reader->run ? "the file ends before its seals, so it was cut short"
                         : "the file is empty");
    return refuse(reader, err);
}

const struct verification *export_reader_findings(const struct export_reader *reader)
{
    return &reader->found;
}

const struct record *export_reader_record(const struct export_reader *reader)
{
    return reader->record;
}

int export_reader_publish(struct export_reader *reader, struct error *err)
{
    for (size_t i = 0; i < reader->draft_count; i++)
        if (blob_draft_publish(reader->drafts[i], err) < 0)
            return -1;
    return 0;
}
