/* A step's output and outcome in E2B's forms. No I/O. An outcome's `displays` are the worker's, and
 * so are not trusted. */
#pragma once

#include "base/json/json.h"

int e2b_status(const struct error *err, bool in_sandbox);
void e2b_put_error(struct buf *out, int status, const char *message);

/* The step has yielded, and its command is still running. */
#define E2B_GOES_ON 202

/* How one kind of call is answered. Each function appends. */
struct e2b_reply_form {
    const char *type;
    int patience_ms; /* With a step that waits for a person: less than the SDK's timeout. */
    /* As in api/next_step.h. It ends with a status, in three digits. That of a stream is 200, or
     * E2B_GOES_ON. */
    void (*render)(struct buf *out, struct json outcome, const char *notice);
    /* The rest are NULL unless it is streamed. */
    void (*begin)(struct buf *out, int number);
    void (*output)(struct buf *out, const char *stream, const struct buf *text);
    void (*fail)(struct buf *out, const struct error *err);
};

extern const struct e2b_reply_form e2b_cell_reply, e2b_process_reply;
extern const struct e2b_reply_form e2b_json_reply, e2b_file_reply;

/* Removes the status from a rendered reply, and returns it. */
int e2b_take_status(struct buf *rendered);
