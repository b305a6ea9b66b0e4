/* GET /metrics; see docs/telemetry.md. */
#pragma once

#include "api/api.h"

route_handler metrics_show;
