/* Verifying, exporting and importing runs. The handlers' context is the `struct api`. */
#pragma once

#include "api/api.h"

route_handler runs_verify;
route_handler runs_export;
route_handler imports_create;
