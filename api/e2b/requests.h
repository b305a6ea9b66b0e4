/* E2B's requests as a run's request, and as the code of steps. No I/O. What Reprise lacks fails
 * with `not_served`. The calls in that code are server/worker/e2b/'s. The values of `envs` are
 * masked. */
#pragma once

#include "server/egress/masks.h"
#include "server/http/query.h"
#include "server/policy/policy.h"
#include "storage/fronts/e2b_sandboxes.h"

/* In Base64, it fits one frame of the worker's. */
#define E2B_MAX_UPLOAD_MIB 10

/* Reads "timeout", or gives E2B's default. */
int e2b_read_timeout(struct json body, int64_t *ms, struct error *err);
/* Checks the body that creates a sandbox, and fills `template`, `auto_pause` and `ends_at`. */
int e2b_read_creation(struct json body, int64_t now, struct e2b_sandbox *sandbox,
                      struct error *err);
/* For a body that passed. Its template is the stored `agent`, or if that is NULL the `runtime`. */
void e2b_put_run(struct buf *run, struct json body, const char *agent, const char *runtime,
                 const struct policy *ceiling, struct masking *masking);
/* The filter `metadata` of a list, which may be NULL. */
int e2b_read_metadata_filter(const char *text, struct query *pairs, struct error *err);

/* Each appends a step's code. Whatever the caller sent is a string literal in it, but for a cell.
 */
int e2b_code_of_cell(struct buf *code, struct json body, struct masking *masking,
                     struct error *err);
/* `timeout_ms` is the header Connect-Timeout-Ms, or NULL. */
int e2b_code_of_process(struct buf *code, const char *body, size_t len, const char *timeout_ms,
                        struct masking *masking, struct error *err);
/* `request` must be an object. */
int e2b_code_of_call(struct buf *code, const char *name, struct json request, struct error *err);
int e2b_code_of_upload(struct buf *code, struct json request, const char *body, size_t len,
                       struct error *err);
