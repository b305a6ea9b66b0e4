#include "server/runner/run_sandbox.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "server/journal/manifest.h"
#include "server/runner/output_files.h"
#include "storage/blob_stream.h"

/* Pieces of input that may be on their way at once. */
#define WINDOW 8

struct transfer {
    struct sandbox *sandbox; /* NULL once it has failed. */
    struct blobs *blobs;
    const struct record *record;
    const struct transfer_handlers *handlers;
    void *arg;

    /* Until the inputs are in place. */
    struct buf info;
    struct json input;          /* The one being sent. */
    struct blob_reader *reader; /* NULL once all have been. */
    bool reading;
    int untaken;

    int64_t room;          /* For the running step's files; 0 if it is to send none. */
    struct intake *intake; /* From the step's first file on. */
};

static void stop(struct transfer *transfer)
{
    sandbox_release(transfer->sandbox);
    blob_reader_free(transfer->reader);
    intake_free(transfer->intake);
    transfer->sandbox = NULL;
    transfer->reader = NULL;
    transfer->intake = NULL;
}

/* The transfer may have been freed when this returns. */
static void on_closed(void *arg, const struct error *why)
{
    struct transfer *transfer = arg;
    struct error copy = *why;

    stop(transfer);
    transfer->handlers->sandbox.closed(transfer->arg, &copy);
}

static void break_off(struct transfer *transfer)
{
    struct error why;

    error_set(&why, ERR_INVALID, "worker_protocol",
              "The worker sent a frame about files that breaks the protocol");
    on_closed(transfer, &why);
}

static void next_input(struct transfer *transfer)
{
    scoped_buf struct buf header = {0};

    blob_reader_free(transfer->reader);
    transfer->reader = NULL;
    if (!json_next(transfer->record->inputs, NULL, &transfer->input)) {
        sandbox_send(transfer->sandbox, JSON_LITERAL("{\"type\":\"seal\"}"), NULL, 0);
        return;
    }
    struct blob blob = manifest_blob(transfer->input);
    transfer->reader = blob_reader_new(transfer->blobs, &blob);
    json_open(&header, NULL, '{');
    json_put_str(&header, "type", "input");
    json_put(&header, "path", json_get(transfer->input, "path"));
    json_close(&header, '}');
    sandbox_send(transfer->sandbox, json_of(&header), NULL, 0);
}

static blob_piece on_piece;

static void read_on(struct transfer *transfer)
{
    if (!transfer->reader || transfer->reading || transfer->untaken >= WINDOW)
        return;
    transfer->reading = true;
    blob_read(transfer->reader, on_piece, transfer);
}

static void on_piece(void *arg, const struct buf *piece, const struct error *err)
{
    struct transfer *transfer = arg;
    struct error why;

    transfer->reading = false;
    if (err) {
        scoped_free char *path = json_strdup(json_get(transfer->input, "path"));
        error_set(&why, err->kind, err->code, "Cannot read the input %s: %s", path, err->message);
        on_closed(transfer, &why);
        return;
    }
    if (piece->len) {
        transfer->untaken++;
        sandbox_send(transfer->sandbox, JSON_LITERAL("{\"type\":\"piece\"}"), piece->data,
                     piece->len);
    } else {
        next_input(transfer);
    }
    read_on(transfer);
}

static void on_ready(void *arg, struct json info)
{
    struct transfer *transfer = arg;

    if (!json_at(transfer->record->inputs, 0).text) {
        transfer->handlers->sandbox.ready(transfer->arg, info);
        return;
    }
    buf_add(&transfer->info, info.text, info.len);
    next_input(transfer);
    read_on(transfer);
}

/* The worker's word on this can be taken, since it has run no agent code yet. */
static void on_sealed(struct transfer *transfer, struct json header)
{
    struct json limit = json_is(json_get(header, "by"), "landlock")
                            ? JSON_LITERAL("{\"limits\":{\"inputs\":\"landlock\"}}")
                            : JSON_LITERAL("{\"limits\":{\"inputs\":\"none\"}}");
    scoped_buf struct buf info = {0};

    json_put_merged(&info, NULL, json_of(&transfer->info), limit);
    buf_free(&transfer->info);
    transfer->handlers->sandbox.ready(transfer->arg, json_of(&info));
}

static void on_input_frame(struct transfer *transfer, struct json type, struct json header)
{
    if (json_is(type, "taken") && transfer->untaken > 0) {
        transfer->untaken--;
        read_on(transfer);
    } else if (json_is(type, "sealed") && !transfer->reader) {
        on_sealed(transfer, header);
    } else {
        break_off(transfer);
    }
}

static void on_stored(void *arg, const struct error *err)
{
    struct transfer *transfer = arg;
    struct error why;

    if (!err) {
        sandbox_pause(transfer->sandbox, false);
        return;
    }
    error_set(&why, err->kind, err->code, "Cannot store the step's files: %s", err->message);
    on_closed(transfer, &why);
}

static void on_file_frame(struct transfer *transfer, struct json header, const char *body,
                          size_t len)
{
    if (!transfer->intake && transfer->room > 0)
        transfer->intake =
            intake_new(transfer->blobs, transfer->record, transfer->room, on_stored, transfer);
    int status = transfer->intake ? intake_take(transfer->intake, header, body, len) : -1;
    if (status < 0)
        break_off(transfer);
    else if (status > 0)
        sandbox_pause(transfer->sandbox, true);
}

static int end_step(struct transfer *transfer)
{
    scoped_buf struct buf files = {0};

    transfer->room = 0;
    if (!transfer->intake)
        return 0;
    if (intake_finish(transfer->intake, &files) < 0)
        return -1;
    intake_free(transfer->intake);
    transfer->intake = NULL;
    transfer->handlers->captured(transfer->arg, json_of(&files));
    return 0;
}

static void on_frame(void *arg, struct json header, const char *body, size_t len)
{
    struct transfer *transfer = arg;
    struct json type = json_get(header, "type");

    if (transfer->info.len)
        on_input_frame(transfer, type, header);
    else if (choice_index(type, FIELDS("file", "piece", "skipped")) >= 0)
        on_file_frame(transfer, header, body, len);
    else if (json_is(type, "done") && end_step(transfer) < 0)
        break_off(transfer);
    else
        transfer->handlers->sandbox.frame(transfer->arg, header, body, len);
}

static void on_delayed(void *arg, const char *cause)
{
    struct transfer *transfer = arg;

    transfer->handlers->sandbox.delayed(transfer->arg, cause);
}

struct transfer *transfer_new(struct sandbox_pool *pool, const struct sandbox_spec *spec,
                              struct blobs *blobs, const struct record *record,
                              const struct transfer_handlers *handlers, void *arg)
{
    static const struct sandbox_handlers ours = {on_ready, on_frame, on_closed, on_delayed};
    struct transfer *transfer = xalloc(sizeof(*transfer));

    *transfer =
        (struct transfer){.blobs = blobs, .record = record, .handlers = handlers, .arg = arg};
    transfer->sandbox = sandbox_acquire(pool, spec, &ours, transfer);
    return transfer;
}

void transfer_send(struct transfer *transfer, struct json header, const char *body, size_t len,
                   double cpu_seconds)
{
    if (!transfer->sandbox)
        return;
    if (cpu_seconds > 0) {
        transfer->room = json_int(json_get(header, "capture_bytes"), 0);
        sandbox_limit_cpu(transfer->sandbox, cpu_seconds);
    }
    sandbox_send(transfer->sandbox, header, body, len);
}

bool transfer_is_missing(const struct transfer *transfer)
{
    return transfer->sandbox && sandbox_is_missing(transfer->sandbox);
}

void transfer_free(struct transfer *transfer)
{
    if (!transfer)
        return;
    stop(transfer);
    buf_free(&transfer->info);
    free(transfer);
}
