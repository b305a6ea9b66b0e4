#include "server/http/request_log.h"

#include "base/clock.h"
#include "base/id.h"
#include "base/json/write.h"
#include "base/log.h"
#include "base/mem.h"
#include "server/notify/metrics.h"

#include <string.h>

#define ID_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_.:=/+"

void request_id_choose(const char *offered, char id[REQUEST_ID_SIZE])
{
    size_t len = offered ? strspn(offered, ID_CHARACTERS) : 0;

    if (len && len < REQUEST_ID_SIZE && !offered[len])
        memcpy(id, offered, len + 1);
    else
        id_new("req", id);
}

static bool is_probe(const char *route)
{
    return route && (strcmp(route, "/healthz") == 0 || strcmp(route, "/readyz") == 0);
}

static void put_known(struct buf *out, const char *key, const char *text)
{
    if (text && *text)
        json_put_str(out, key, text);
}

static void count(const struct request_summary *summary)
{
    scoped_free char *code = xprintf("%d", summary->status);
    scoped_free char *route = summary->route && *summary->route
                                  ? xprintf("%s %s", summary->method, summary->route)
                                  : NULL;

    metrics_add(METRIC_HTTP_REQUESTS, 1, route ? route : "none", code);
}

void request_log(const struct request_summary *summary)
{
    scoped_buf struct buf fields = {0};

    if (!summary->is_from_peer)
        count(summary);
    if (is_probe(summary->route))
        return;
    json_open(&fields, NULL, '{');
    json_put_str(&fields, "request_id", summary->id);
    put_known(&fields, "method", summary->method);
    put_known(&fields, "route", summary->route);
    json_put_int(&fields, "status", summary->status);
    json_put_int(&fields, "ms", clock_monotonic_ms() - summary->started_ms);
    put_known(&fields, "key", summary->key);
    put_known(&fields, "run", summary->run);
    if (summary->is_from_peer || summary->was_forwarded)
        json_put_str(&fields, "forwarded", summary->is_from_peer ? "in" : "out");
    json_close(&fields, '}');
    log_fields(summary->status >= 500 ? LOG_LEVEL_WARN : LOG_LEVEL_INFO, "request",
               json_of(&fields));
}
