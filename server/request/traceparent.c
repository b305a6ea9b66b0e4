#include "server/request/traceparent.h"

#include <string.h>

static bool is_hex_field(const char *text, size_t digits, bool may_be_zero)
{
    return strspn(text, "0123456789abcdef") == digits &&
           (may_be_zero || strspn(text, "0") < digits);
}

bool traceparent_valid(const char *header)
{
    return header && strlen(header) == TRACEPARENT_LEN && strncmp(header, "00-", TRACE_AT) == 0 &&
           is_hex_field(header + TRACE_AT, TRACE_DIGITS, false) && header[SPAN_AT - 1] == '-' &&
           is_hex_field(header + SPAN_AT, SPAN_DIGITS, false) && header[FLAGS_AT - 1] == '-' &&
           is_hex_field(header + FLAGS_AT, 2, true);
}
