/* The W3C traceparent header, by which a run continues its caller's trace. */
#pragma once

#include <stdbool.h>

#define TRACE_DIGITS 32
#define SPAN_DIGITS 16
/* Places in "00-TRACE-SPAN-FLAGS". */
#define TRACE_AT 3
#define SPAN_AT (TRACE_AT + TRACE_DIGITS + 1)
#define FLAGS_AT (SPAN_AT + SPAN_DIGITS + 1)
#define TRACEPARENT_LEN (FLAGS_AT + 2)

/* Accepts NULL. */
bool traceparent_valid(const char *header);
