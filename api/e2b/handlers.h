/* What api/e2b/routes.c lists. The context is the `struct api`, and the segment "id" the run. */
#pragma once

#include "api/e2b/e2b.h"

route_handler e2b_create, e2b_list, e2b_show, e2b_connect, e2b_set_timeout, e2b_pause, e2b_kill;
/* These take a sandbox's token. The `detail` of e2b_call names a call of the worker. */
route_handler e2b_health, e2b_execute, e2b_start_process, e2b_call, e2b_read_file, e2b_write_files;

/* Answers with an error in E2B's shape. */
void e2b_fail(struct request *request, const struct error *err);
void e2b_reply_empty(struct request *request);
