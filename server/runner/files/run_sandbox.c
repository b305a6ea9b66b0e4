#include "server/runner/files/run_sandbox.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "server/runner/files/blob_sender.h"
#include "server/runner/files/checkpoint_parts.h"
#include "server/runner/files/output_files.h"
#include "storage/blob_stream.h"

#include <string.h>

#define SAVING_CPU_SECONDS 60

/* A frame that waits for inputs. */
struct held_frame {
    struct buf header;
    double cpu_seconds;
};

struct run_sandbox {
    struct sandbox *sandbox; /* NULL once it has failed. */
    struct blobs *blobs;
    const char *project;
    const struct record *record;
    const struct run_sandbox_handlers *handlers;
    void *arg;
    bool paused, storing;        /* Either holds the worker's frames back. */
    struct blob_writer *blocked; /* Or NULL. Borrowed from `output_files` or `parts`. */

    struct blob_sender sender;
    struct buf info;   /* Until the first inputs are sealed. */
    struct json input; /* The last that has been begun. */
    int inputs_begun;
    int step; /* The inputs that this one sees are being sent, or have been. */
    bool sending_inputs;
    struct held_frame *held;
    int held_count;

    int64_t room;                      /* For the running step's files; 0 if it is to send none. */
    struct output_files *output_files; /* From the step's first file on. */

    int64_t checkpoint_room;        /* For the running step's. */
    struct checkpoint_parts *parts; /* From a step's end until its checkpoint's. */
    bool allowance_renewed;
    struct buf fetchable; /* The parts of the checkpoint that is being restored. */
};

static void stop(struct run_sandbox *run_sandbox)
{
    sandbox_release(run_sandbox->sandbox);
    blob_sender_stop(&run_sandbox->sender);
    output_files_free(run_sandbox->output_files);
    checkpoint_parts_free(run_sandbox->parts);
    run_sandbox->sandbox = NULL;
    run_sandbox->blocked = NULL;
    run_sandbox->output_files = NULL;
    run_sandbox->parts = NULL;
}

/* The run_sandbox may have been freed when this returns. */
static void on_closed(void *arg, const struct error *why)
{
    struct run_sandbox *run_sandbox = arg;
    struct error copy = *why;

    stop(run_sandbox);
    run_sandbox->handlers->sandbox.closed(run_sandbox->arg, &copy);
}

/* A fault of the disk or the database says nothing about the step, which runs again when that has
 * passed. */
static void on_file_failed(struct run_sandbox *run_sandbox, const struct error *why, int64_t bytes)
{
    if (why->kind != ERR_DISK_FULL && why->kind != ERR_INTERNAL && why->kind != ERR_UNAVAILABLE) {
        on_closed(run_sandbox, why);
        return;
    }
    stop(run_sandbox);
    run_sandbox->handlers->blocked(run_sandbox->arg, why, bytes, true);
}

static void break_off(struct run_sandbox *run_sandbox)
{
    struct error why;

    error_set(&why, ERR_INVALID, "worker_protocol",
              "The worker sent a frame about files that breaks the protocol");
    on_closed(run_sandbox, &why);
}

/* The next input, if the step that is about to run sees it. */
static struct json due_input(const struct run_sandbox *run_sandbox)
{
    struct json input = run_sandbox->input;

    return json_next(run_sandbox->record->inputs, NULL, &input) &&
                   json_int(json_get(input, "step"), 0) <= run_sandbox->step
               ? input
               : (struct json){0};
}

static void send_held(struct run_sandbox *run_sandbox)
{
    scoped_free struct held_frame *held = run_sandbox->held;
    int count = run_sandbox->held_count;

    run_sandbox->held = NULL;
    run_sandbox->held_count = 0;
    for (int i = 0; i < count; i++) {
        run_sandbox_send(run_sandbox, json_of(&held[i].header), held[i].cpu_seconds);
        buf_free(&held[i].header);
    }
}

static void next_input(void *arg, const struct error *err)
{
    struct run_sandbox *run_sandbox = arg;
    struct json input = due_input(run_sandbox);
    scoped_buf struct buf header = {0};
    struct error why;

    if (err) {
        scoped_free char *path = json_strdup(json_get(run_sandbox->input, "path"));
        const char *advice = strcmp(err->code, "blob_damaged") == 0
                                 ? ". Mend it with `reprise check --mend BACKUP`, or upload it "
                                   "again; then retry the run"
                                 : "";
        error_set(&why, err->kind, err->code, "Cannot read the input %s: %s%s", path, err->message,
                  advice);
        on_file_failed(run_sandbox, &why, 0);
        return;
    }
    run_sandbox->sending_inputs = input.text != NULL;
    if (!input.text) {
        sandbox_send(run_sandbox->sandbox,
                     run_sandbox->info.len ? JSON_LITERAL("{\"type\":\"seal\"}")
                                           : JSON_LITERAL("{\"type\":\"inputs_end\"}"),
                     NULL, 0);
        send_held(run_sandbox);
        return;
    }
    const struct blob blob = manifest_blob(input);
    run_sandbox->input = input;
    run_sandbox->inputs_begun++;
    json_open(&header, NULL, '{');
    json_put_str(&header, "type", "input");
    json_put(&header, "path", json_get(input, "path"));
    json_close(&header, '}');
    sandbox_send(run_sandbox->sandbox, json_of(&header), NULL, 0);
    blob_sender_start(&run_sandbox->sender, &blob, next_input);
}

static void on_ready(void *arg, struct json info)
{
    struct run_sandbox *run_sandbox = arg;

    if (!json_at(run_sandbox->record->inputs, 0).text) {
        run_sandbox->handlers->sandbox.ready(run_sandbox->arg, info);
        return;
    }
    buf_add(&run_sandbox->info, info.text, info.len);
    next_input(run_sandbox, NULL);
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

static void on_fetched(void *arg, const struct error *err)
{
    struct run_sandbox *run_sandbox = arg;

    if (err && err->kind == ERR_UNAVAILABLE)
        on_file_failed(run_sandbox, err, 0);
    else if (err)
        on_closed(run_sandbox, err);
    else
        sandbox_send(run_sandbox->sandbox, JSON_LITERAL("{\"type\":\"fetched\"}"), NULL, 0);
}

static int fetch(struct run_sandbox *run_sandbox, struct json digest)
{
    json_each (part, json_of(&run_sandbox->fetchable)) {
        if (run_sandbox->sender.reader || !json_same(json_get(part, "digest"), digest))
            continue;
        const struct blob blob = manifest_blob(part);
        blob_sender_start(&run_sandbox->sender, &blob, on_fetched);
        return 0;
    }
    return -1;
}

void run_sandbox_pause(struct run_sandbox *run_sandbox, bool paused)
{
    if (run_sandbox->blocked && run_sandbox->paused && !paused) {
        blob_writer_retry(run_sandbox->blocked);
        run_sandbox->blocked = NULL;
    }
    run_sandbox->paused = paused;
    if (run_sandbox->sandbox)
        sandbox_pause(run_sandbox->sandbox, paused || run_sandbox->storing);
}

static void set_storing(struct run_sandbox *run_sandbox, bool storing)
{
    run_sandbox->storing = storing;
    run_sandbox_pause(run_sandbox, run_sandbox->paused);
}

static void on_stored(struct run_sandbox *run_sandbox, struct blob_writer *writer, const char *what,
                      const struct error *err)
{
    struct error why;

    if (!err) {
        set_storing(run_sandbox, false);
        return;
    }
    error_set(&why, err->kind, err->code, "Cannot store %s: %s", what, err->message);
    if (!blob_writer_blocked(writer)) {
        on_file_failed(run_sandbox, &why, blob_writer_wanted(writer));
        return;
    }
    run_sandbox->blocked = writer;
    run_sandbox->handlers->blocked(run_sandbox->arg, &why, blob_writer_wanted(writer), false);
}

static void on_file_stored(void *arg, const struct error *err)
{
    struct run_sandbox *run_sandbox = arg;

    on_stored(run_sandbox, output_files_writer(run_sandbox->output_files), "the step's files", err);
}

/* These return as output_files_take() does. */
static int take_file_frame(struct run_sandbox *run_sandbox, struct json header, const char *body,
                           size_t len)
{
    if (!run_sandbox->output_files && run_sandbox->room > 0)
        run_sandbox->output_files =
            output_files_new(run_sandbox->blobs, run_sandbox->project, run_sandbox->record,
                             run_sandbox->room, on_file_stored, run_sandbox);
    return run_sandbox->output_files
               ? output_files_take(run_sandbox->output_files, header, body, len)
               : -1;
}

static void on_part_stored(void *arg, const struct error *err)
{
    struct run_sandbox *run_sandbox = arg;

    on_stored(run_sandbox, checkpoint_parts_writer(run_sandbox->parts), "a checkpoint", err);
}

static int end_step(struct run_sandbox *run_sandbox, struct json done)
{
    scoped_buf struct buf files = {0};

    if (run_sandbox->parts)
        return -1;
    run_sandbox->handlers->storing(run_sandbox->arg, false);
    if (run_sandbox->checkpoint_room > 0 && json_true(json_get(done, "checkpoint")))
        run_sandbox->parts =
            checkpoint_parts_new(run_sandbox->blobs, run_sandbox->project,
                                 run_sandbox->checkpoint_room, on_part_stored, run_sandbox);
    run_sandbox->room = run_sandbox->checkpoint_room = 0;
    run_sandbox->allowance_renewed = false;
    if (!run_sandbox->output_files)
        return 0;
    if (output_files_finish(run_sandbox->output_files, &files) < 0)
        return -1;
    output_files_free(run_sandbox->output_files);
    run_sandbox->output_files = NULL;
    run_sandbox->handlers->captured(run_sandbox->arg, json_of(&files));
    return 0;
}

/* For a frame that the machine gets too. `body` is what a `checkpoint` is to have. */
static int take_note(struct run_sandbox *run_sandbox, struct json type, struct json header,
                     struct buf *body)
{
    if (json_is(type, "done"))
        return end_step(run_sandbox, header);
    if (json_is(type, "restored")) {
        buf_free(&run_sandbox->fetchable);
        return run_sandbox->sender.reader ? -1 : 0;
    }
    if (choice_index(type, FIELDS("saving", "checkpoint")) < 0)
        return 0;
    if (!run_sandbox->parts)
        return -1;
    if (json_is(type, "checkpoint")) {
        run_sandbox->handlers->storing(run_sandbox->arg, false);
        checkpoint_parts_list(run_sandbox->parts, body);
        checkpoint_parts_free(run_sandbox->parts);
        run_sandbox->parts = NULL;
    } else if (!run_sandbox->allowance_renewed) {
        run_sandbox->allowance_renewed = true;
        sandbox_limit_cpu(run_sandbox->sandbox, SAVING_CPU_SECONDS);
    }
    return 0;
}

static void on_frame(void *arg, struct json header, const char *body, size_t len)
{
    struct run_sandbox *run_sandbox = arg;
    struct json type = json_get(header, "type");
    scoped_buf struct buf parts = {0};
    int status;

    if (choice_index(type, FIELDS("file", "part")) >= 0)
        run_sandbox->handlers->storing(run_sandbox->arg, true);
    if (json_is(type, "taken")) {
        status = blob_sender_on_taken(&run_sandbox->sender);
    } else if (run_sandbox->info.len) {
        status = json_is(type, "sealed") && !run_sandbox->sending_inputs ? 0 : -1;
        if (status == 0)
            on_sealed(run_sandbox, header);
    } else if (json_is(type, "fetch")) {
        status = fetch(run_sandbox, json_get(header, "digest"));
    } else if (run_sandbox->parts && choice_index(type, FIELDS("part", "piece")) >= 0) {
        status = checkpoint_parts_take(run_sandbox->parts, header, body, len);
    } else if (choice_index(type, FIELDS("file", "piece", "skipped")) >= 0) {
        status = take_file_frame(run_sandbox, header, body, len);
    } else if ((status = take_note(run_sandbox, type, header, &parts)) == 0) {
        run_sandbox->handlers->sandbox.frame(
            run_sandbox->arg, header, parts.len ? parts.data : body, parts.len ? parts.len : len);
    }
    if (status < 0)
        break_off(run_sandbox);
    else if (status > 0)
        set_storing(run_sandbox, true);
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
    run_sandbox->sender = (struct blob_sender){run_sandbox->sandbox, blobs, project, run_sandbox};
    return run_sandbox;
}

void run_sandbox_send(struct run_sandbox *run_sandbox, struct json header, double cpu_seconds)
{
    struct json type = json_get(header, "type");
    bool is_exec = json_is(type, "exec"), is_restore = json_is(type, "restore");
    bool was_sending = run_sandbox->sending_inputs;

    if (!run_sandbox->sandbox)
        return;
    if ((is_exec || is_restore) && !was_sending)
        run_sandbox->step = (int)json_int(json_get(header, "step"), 0);
    if (was_sending || ((is_exec || is_restore) && due_input(run_sandbox).text)) {
        struct held_frame *held = array_push(run_sandbox->held, run_sandbox->held_count);
        buf_add(&held->header, header.text, header.len);
        held->cpu_seconds = cpu_seconds;
        if (!was_sending)
            next_input(run_sandbox, NULL);
        return;
    }
    if (is_exec) {
        run_sandbox->room = json_int(json_get(header, "capture_bytes"), 0);
        run_sandbox->checkpoint_room = json_int(json_get(header, "checkpoint"), 0);
        run_sandbox->allowance_renewed = true;
    }
    if (is_restore)
        json_put(&run_sandbox->fetchable, NULL, json_get(header, "parts"));
    if (cpu_seconds > 0)
        sandbox_limit_cpu(run_sandbox->sandbox, cpu_seconds);
    sandbox_send(run_sandbox->sandbox, header, NULL, 0);
}

void run_sandbox_move(struct run_sandbox *run_sandbox, const struct record *record, void *arg)
{
    run_sandbox->record = record;
    run_sandbox->arg = arg;
    run_sandbox->input = run_sandbox->inputs_begun
                             ? json_at(record->inputs, (size_t)run_sandbox->inputs_begun - 1)
                             : (struct json){0};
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
    send_held(run_sandbox);
    buf_free(&run_sandbox->info);
    buf_free(&run_sandbox->fetchable);
    free(run_sandbox);
}
