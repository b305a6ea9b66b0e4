#include "server/journal/format.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <string.h>

static atomic_int in_use = NEWEST_FORMAT;

int format_in_use(void)
{
    return in_use;
}

void format_use(int format)
{
    in_use = format;
}

int64_t format_stated(struct json data)
{
    static const char start[] = "{\"format\":";

    /* So that a large event is not searched. */
    if (data.len < sizeof(start) || memcmp(data.text, start, sizeof(start) - 1) != 0)
        return 1;
    return json_int(json_get(data, "format"), 1);
}

int format_too_new(const char *run, int64_t seq, struct error *err)
{
    return error_set(err, ERR_CONFLICT, JOURNAL_TOO_NEW,
                     "event %" PRId64 " of %s was written by a newer Reprise, so this one leaves "
                     "the run as it is. Upgrade Reprise",
                     seq, run);
}

bool error_is_too_new(const struct error *err)
{
    return err->code && strcmp(err->code, JOURNAL_TOO_NEW) == 0;
}
