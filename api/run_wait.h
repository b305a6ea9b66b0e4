/* Reading a run off the loop, now or once it has ended, or it or a sub-agent awaits a decision. */
#pragma once

#include "api/api.h"
#include "server/views/view.h"

struct run_wait;

/* Unless there is an error, `run` is as the view gives it, and its bytes may be taken. */
typedef void run_wait_done(void *arg, struct buf *run, const struct error *err);

/* `view` is view_run(), or gives its "status" and is as quick. Without `until_settled`, reads the
 * run as it is. Fails with `not_found` unless the run is in the project. `done` runs once, after
 * this has returned, and the wait is then freed. */
struct run_wait *run_wait_start(struct api *api, const char *project, const char *run,
                                view_function *view, bool until_settled, run_wait_done *done,
                                void *arg);
/* Waits no more: `done` follows soon, with the run as it is. */
void run_wait_hurry(struct run_wait *wait);
/* In place of `done`. Accepts NULL. */
void run_wait_cancel(struct run_wait *wait);
