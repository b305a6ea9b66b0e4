/* The handlers that routes.c lists. Their context is the `struct api`. */
#pragma once

#include "api/api.h"

route_handler agents_index, agents_show, agents_store, agents_remove;
route_handler artifacts_show, artifacts_content, artifacts_promote;
route_handler callbacks_receive;
route_handler failures_index, dismissals_create;
route_handler keys_create, keys_index, keys_delete, sign_in_links_create;
route_handler retries_create, retries_index, retries_show, retries_runs, retries_cancel;
route_handler schedules_index, schedules_show, schedules_store, schedules_remove;
route_handler schedules_pause, schedules_resume, schedules_run;
route_handler runs_index, runs_delete, runs_verify, runs_export, imports_create;
route_handler metrics_show, readiness, reload_request, restored_show, restored_delete;
route_locator callbacks_locate;
