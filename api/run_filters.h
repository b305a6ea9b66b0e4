/* GET /v1/runs. */
#pragma once

#include "api/api.h"

route_handler runs_index;
