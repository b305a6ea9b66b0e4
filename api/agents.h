/* The routes of stored agents. */
#pragma once

#include "server/http/router.h"

route_handler agents_index, agents_show, agents_store, agents_remove;
