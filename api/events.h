/* A run's journal as server-sent events; see docs/reference/api/streams.md. */
#pragma once

#include "api/api.h"

/* Whether the request's Accept header asks for a stream. */
bool events_wanted(const struct request *request);
route_handler events_stream;
