/* The routes of docs/operations.md. */
#pragma once

#include "server/http/router.h"

route_handler readiness;
route_handler runs_delete;
