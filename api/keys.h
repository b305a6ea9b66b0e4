/* The routes of docs/access.md. */
#pragma once

#include "api/api.h"

route_handler keys_create, keys_index, keys_delete;
