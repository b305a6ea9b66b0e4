/* One-time links that sign a browser in under the caller's key. */
#pragma once

#include "api/api.h"

route_handler sign_in_links_create;
