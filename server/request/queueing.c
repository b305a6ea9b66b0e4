#include "server/request/queueing.h"

#include "base/clock.h"
#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"

#include <string.h>

#define MAX_KEY 256

static int read_priority(struct json from, int64_t *priority, struct error *err)
{
    return field_int(from, "", "priority", -MAX_PRIORITY, MAX_PRIORITY, priority, err);
}

int queueing_check_priority(struct json body, struct error *err)
{
    return read_priority(body, &(int64_t){0}, err);
}

static int read_start(struct json body, int64_t *start_at, struct error *err)
{
    scoped_free char *text = NULL;

    if (field_str(body, "", "start_at", &text, err) < 0)
        return -1;
    if (text && (!clock_parse(text, start_at) || *start_at < 0 || *start_at > MAX_START_AT))
        return error_field(err, "invalid_field", "", "start_at",
                           "expected a time with its offset, as in 2030-01-31T09:00:00+01:00 or "
                           "2030-01-31T08:00:00Z, from 1970 to 9999");
    return 0;
}

static int read_key(struct json from, char **key, struct error *err)
{
    if (field_str(from, "", "concurrency_key", key, err) < 0)
        return -1;
    if (*key && (!**key || strlen(*key) > MAX_KEY))
        return error_field(err, "invalid_field", "", "concurrency_key", "expected 1 to %d bytes",
                           MAX_KEY);
    return 0;
}

/* An inherited value is checked too, since it may have been imported. */
static struct json giver_of(const char *name, struct json body, struct json inherited)
{
    return json_present(json_get(body, name)) ? body : inherited;
}

int queueing_put(struct buf *data, struct json body, struct json inherited, struct error *err)
{
    scoped_free char *key = NULL;
    int64_t priority = 0, start_at = 0;

    if (read_priority(giver_of("priority", body, inherited), &priority, err) < 0 ||
        read_start(body, &start_at, err) < 0 ||
        read_key(giver_of("concurrency_key", body, inherited), &key, err) < 0) {
        buf_free(data);
        return -1;
    }
    if (priority)
        json_put_int(data, "priority", priority);
    if (start_at)
        json_put_int(data, "start_at", start_at);
    if (key)
        json_put_str(data, "concurrency_key", key);
    return 0;
}
