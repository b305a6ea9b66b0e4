/* From flags and files to the fields of a request. The server judges the values. */
#pragma once

#include "base/json/write.h"
#include "cli/args.h"

/* What `run` and `fork` may set in "agent", and in its "policy". */
extern const struct flag agent_flags[], policy_flags[];
/* --agent, which those two are laid over; and --image, which goes with a task. */
extern const struct flag base_agent_flags[], task_flags[];

/* --credential, which put_credentials() writes as "credentials". */
extern const struct flag credential_flags[];
int put_credentials(struct buf *out, const struct args *args, struct error *err);

/* --priority, --start-at and --concurrency-key, which put_queueing() writes; and --detach. */
extern const struct flag queue_flags[];
int put_queueing(struct buf *out, const struct args *args, struct error *err);

/* Reads a text file, or standard input for "-", without its byte-order mark and with CRLF as LF.
 * Refuses what is not UTF-8. `text` starts empty. */
int read_text_file(const char *path, struct buf *text, struct error *err);
/* Writes such a file as a string. */
int put_file(struct buf *out, const char *key, const char *path, struct error *err);
/* Writes `text` as the JSON that it is, or else as a string. */
int put_json_or_text(struct buf *out, const char *key, const char *text, struct error *err);

/* Each writes the flag's value, if it was given, as the member of that name with _ for -. */
int put_text_flag(struct buf *out, const struct args *args, const char *name, struct error *err);
int put_json_flag(struct buf *out, const struct args *args, const char *name, struct error *err);
int put_file_flag(struct buf *out, const struct args *args, const char *name, struct error *err);

/* Writes "task", from standard input for "-", and "images". */
int put_task(struct buf *out, const char *task, const struct args *args, struct error *err);
/* Writes agent_flags and policy_flags over `base`: a stored agent's name, a .json file, or NULL. */
int write_agent(struct buf *out, const char *base, const struct args *args, const char *model,
                struct error *err);
/* Writes that as "agent", over --agent. `model` is what client_model() gave. */
int put_agent(struct buf *out, const struct args *args, const char *model, struct error *err);
/* Fails unless `text`, which the user knows as `what`, is UTF-8. */
int require_utf8(const char *what, const char *text, struct error *err);
