/* Schedules as the API shows them. The rules of server/views/view.h hold. */
#pragma once

#include "server/views/view.h"

/* The one that `run` names. Its next times are `limit` in number, and follow `created.after` if
 * that is set. */
view_function view_schedule;
/* A page, by name. Each has only the latest entry of its history. */
view_function view_schedules;
