#include "server/runner/run_sandbox.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "server/journal/manifest.h"
#include "server/runner/output_files.h"
#include "storage/blob_stream.h"

/* Pieces of input that may be on their way at once. */
#define WINDOW 8

struct run_sandbox {
    struct sandbox *sandbox; /* NULL once it has failed. */
    struct blobs *blobs;
    const char *project;
    const struct record *record;
    const struct run_sandbox_handlers *handlers;
    void *arg;
    bool paused, storing; /* Either holds the worker's frames back. */

    /* Until the inputs are in place. */
    struct buf info;
    struct json input;          /* The one being sent. */
    struct blob_reader *reader; /* NULL once all have been. */
    bool reading;
    int untaken;

    int64_t room;                      /* For the running step's files; 0 if it is to send none. */
    struct output_files *output_files; /* From the step's first file on. */
};

static void stop(struct run_sandbox *run_sandbox)
{
    sandbox_release(run_sandbox->sandbox);
    blob_reader_free(run_sandbox->reader);
    output_files_free(run_sandbox->output_files);
    run_sandbox->sandbox = NULL;
    run_sandbox->reader = NULL;
    run_sandbox->output_files = NULL;
}

/* The run_sandbox may have been freed when this returns. */
static void on_closed(void *arg, const struct error *why)
{
    struct run_sandbox *run_sandbox = arg;
    struct error copy = *why;

    stop(run_sandbox);
    run_sandbox->handlers->sandbox.closed(run_sandbox->arg, &copy);
}

static void break_off(struct run_sandbox *run_sandbox)
{
    struct error why;

    error_set(&why, ERR_INVALID, "worker_protocol",
              "The worker sent a frame about files that breaks the protocol");
    on_closed(run_sandbox, &why);
}

static void next_input(struct run_sandbox *run_sandbox)
{
    scoped_buf struct buf header = {0};

    blob_reader_free(run_sandbox->reader);
    run_sandbox->reader = NULL;
    if (!json_next(run_sandbox->record->inputs, NULL, &run_sandbox->input)) {
        sandbox_send(run_sandbox->sandbox, JSON_LITERAL("{\"type\":\"seal\"}"), NULL, 0);
        return;
    }
    struct blob blob = manifest_blob(run_sandbox->input);
    run_sandbox->reader = blob_reader_new(run_sandbox->blobs, run_sandbox->project, &blob);
    json_open(&header, NULL, '{');
    json_put_str(&header, "type", "input");
    json_put(&header, "path", json_get(run_sandbox->input, "path"));
    json_close(&header, '}');
    sandbox_send(run_sandbox->sandbox, json_of(&header), NULL, 0);
}

static blob_piece on_piece;

static void read_on(struct run_sandbox *run_sandbox)
{
    if (!run_sandbox->reader || run_sandbox->reading || run_sandbox->untaken >= WINDOW)
        return;
    run_sandbox->reading = true;
    blob_read(run_sandbox->reader, on_piece, run_sandbox);
}

static void on_piece(void *arg, const struct buf *piece, const struct error *err)
{
    struct run_sandbox *run_sandbox = arg;
    struct error why;

    run_sandbox->reading = false;
    if (err) {
        scoped_free char *path = json_strdup(json_get(run_sandbox->input, "path"));
        error_set(&why, err->kind, err->code, "Cannot read the input %s: %s", path, err->message);
        on_closed(run_sandbox, &why);
        return;
    }
    if (piece->len) {
        run_sandbox->untaken++;
        sandbox_send(run_sandbox->sandbox, JSON_LITERAL("{\"type\":\"piece\"}"), piece->data,
                     piece->len);
    } else {
        next_input(run_sandbox);
    }
    read_on(run_sandbox);
}

static void on_ready(void *arg, struct json info)
{
    struct run_sandbox *run_sandbox = arg;

    if (!json_at(run_sandbox->record->inputs, 0).text) {
        run_sandbox->handlers->sandbox.ready(run_sandbox->arg, info);
        return;
    }
    buf_add(&run_sandbox->info, info.text, info.len);
    next_input(run_sandbox);
    read_on(run_sandbox);
}

/* The worker's word on this can be taken, since it has run no agent code yet. */
static void on_sealed(struct run_sandbox *run_sandbox, struct json header)
{
    struct json limit = json_is(json_get(header, "by"), "landlock")
                            ? JSON_LITERAL("{\"limits\":{\"inputs\":\"landlock\"}}")
                            : JSON_LITERAL("{\"limits\":{\"inputs\":\"none\"}}");
    scoped_buf struct buf info = {0};

    json_put_merged(&info, NULL, json_of(&run_sandbox->info), limit);
    buf_free(&run_sandbox->info);
    run_sandbox->handlers->sandbox.ready(run_sandbox->arg, json_of(&info));
}

static void on_input_frame(struct run_sandbox *run_sandbox, struct json type, struct json header)
{
    if (json_is(type, "taken") && run_sandbox->untaken > 0) {
        run_sandbox->untaken--;
        read_on(run_sandbox);
    } else if (json_is(type, "sealed") && !run_sandbox->reader) {
        on_sealed(run_sandbox, header);
    } else {
        break_off(run_sandbox);
    }
}

void run_sandbox_pause(struct run_sandbox *run_sandbox, bool paused)
{
    run_sandbox->paused = paused;
    if (run_sandbox->sandbox)
        sandbox_pause(run_sandbox->sandbox, paused || run_sandbox->storing);
}

static void set_storing(struct run_sandbox *run_sandbox, bool storing)
{
    run_sandbox->storing = storing;
    run_sandbox_pause(run_sandbox, run_sandbox->paused);
}

static void on_stored(void *arg, const struct error *err)
{
    struct run_sandbox *run_sandbox = arg;
    struct error why;

    if (!err) {
        set_storing(run_sandbox, false);
        return;
    }
    error_set(&why, err->kind, err->code, "Cannot store the step's files: %s", err->message);
    on_closed(run_sandbox, &why);
}

static void on_file_frame(struct run_sandbox *run_sandbox, struct json header, const char *body,
                          size_t len)
{
    if (!run_sandbox->output_files && run_sandbox->room > 0)
        run_sandbox->output_files =
            output_files_new(run_sandbox->blobs, run_sandbox->project, run_sandbox->record,
                             run_sandbox->room, on_stored, run_sandbox);
    int status = run_sandbox->output_files
                     ? output_files_take(run_sandbox->output_files, header, body, len)
                     : -1;
    if (status < 0)
        break_off(run_sandbox);
    else if (status > 0)
        set_storing(run_sandbox, true);
}

static int end_step(struct run_sandbox *run_sandbox)
{
    scoped_buf struct buf files = {0};

    run_sandbox->room = 0;
    if (!run_sandbox->output_files)
        return 0;
    if (output_files_finish(run_sandbox->output_files, &files) < 0)
        return -1;
    output_files_free(run_sandbox->output_files);
    run_sandbox->output_files = NULL;
    run_sandbox->handlers->captured(run_sandbox->arg, json_of(&files));
    return 0;
}

static void on_frame(void *arg, struct json header, const char *body, size_t len)
{
    struct run_sandbox *run_sandbox = arg;
    struct json type = json_get(header, "type");

    if (run_sandbox->info.len)
        on_input_frame(run_sandbox, type, header);
    else if (choice_index(type, FIELDS("file", "piece", "skipped")) >= 0)
        on_file_frame(run_sandbox, header, body, len);
    else if (json_is(type, "done") && end_step(run_sandbox) < 0)
        break_off(run_sandbox);
    else
        run_sandbox->handlers->sandbox.frame(run_sandbox->arg, header, body, len);
}

static void on_delayed(void *arg, const char *cause)
{
    struct run_sandbox *run_sandbox = arg;

    run_sandbox->handlers->sandbox.delayed(run_sandbox->arg, cause);
}

struct run_sandbox *run_sandbox_new(struct sandbox_pool *pool, const struct sandbox_spec *spec,
                                    struct blobs *blobs, const char *project,
                                    const struct record *record,
                                    const struct run_sandbox_handlers *handlers, void *arg)
{
    static const struct sandbox_handlers ours = {on_ready, on_frame, on_closed, on_delayed};
    struct run_sandbox *run_sandbox = xalloc(sizeof(*run_sandbox));

    *run_sandbox = (struct run_sandbox){
        .blobs = blobs, .project = project, .record = record, .handlers = handlers, .arg = arg};
    run_sandbox->sandbox = sandbox_acquire(pool, spec, &ours, run_sandbox);
    return run_sandbox;
}

void run_sandbox_send(struct run_sandbox *run_sandbox, struct json header, double cpu_seconds)
{
    if (!run_sandbox->sandbox)
        return;
    if (cpu_seconds > 0) {
        run_sandbox->room = json_int(json_get(header, "capture_bytes"), 0);
        sandbox_limit_cpu(run_sandbox->sandbox, cpu_seconds);
    }
    sandbox_send(run_sandbox->sandbox, header, NULL, 0);
}

bool run_sandbox_is_missing(const struct run_sandbox *run_sandbox)
{
    return run_sandbox->sandbox && sandbox_is_missing(run_sandbox->sandbox);
}

void run_sandbox_free(struct run_sandbox *run_sandbox)
{
    if (!run_sandbox)
        return;
    stop(run_sandbox);
    buf_free(&run_sandbox->info);
    free(run_sandbox);
}
