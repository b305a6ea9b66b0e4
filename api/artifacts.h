/* The routes of one artifact. The handlers' context is the `struct api`. */
#pragma once

#include "api/api.h"

route_handler artifacts_show;
route_handler artifacts_content;
route_handler artifacts_promote;
