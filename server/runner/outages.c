#include "server/runner/outages.h"

#include "base/crypto.h"
#include "base/mem.h"

#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#define FIRST_PAUSE_MS ((int64_t)500)
#define LONGEST_PAUSE_MS 15000
/* A probe that has not failed by then may be hanging, or its run may have been cancelled first. */
#define PROBE_MS 30000

struct model_health {
    char endpoint[DIGEST_SIZE]; /* That of the last request, or "". */
    bool works;
    int credit; /* How many waiting runs may go. */
    int64_t pause_ms, probe_at;
};

static struct model_health *health_of(struct outages *outages, const char *model)
{
    struct model_health *health = map_get(&outages->by_name, model);

    if (!health) {
        health = xalloc(sizeof(*health));
        map_put(&outages->by_name, model, health);
    }
    return health;
}

void outages_free(struct outages *outages)
{
    map_free_with_values(&outages->by_name);
}

void outages_note_request(struct outages *outages, const char *model, const char *endpoint)
{
    struct model_health *health = health_of(outages, model);

    if (*health->endpoint && !outages_is_current(outages, model, endpoint))
        *health = (struct model_health){0};
    snprintf(health->endpoint, sizeof(health->endpoint), "%s", endpoint);
}

bool outages_is_current(struct outages *outages, const char *model, const char *endpoint)
{
    return strcmp(health_of(outages, model)->endpoint, endpoint) == 0;
}

void outages_note_reply(struct outages *outages, const char *model)
{
    struct model_health *health = health_of(outages, model);

    health->works = true;
    health->credit = MIN(health->credit + 2, OUTAGE_BATCH);
    health->pause_ms = health->probe_at = 0;
}

void outages_note_no_news(struct outages *outages, const char *model, int64_t now)
{
    struct model_health *health = health_of(outages, model);

    health->probe_at = MIN(health->probe_at, now + health->pause_ms);
}

bool outages_note_failure(struct outages *outages, const char *model, int64_t now)
{
    struct model_health *health = health_of(outages, model);

    health->credit = 0;
    health->probe_at = now + health->pause_ms;
    return health->works;
}

bool outages_admit(struct outages *outages, const char *model, int64_t retry_at, int64_t now)
{
    struct model_health *health = health_of(outages, model);

    health->works = true;
    if (now < retry_at || (!health->credit && now < health->probe_at))
        return false;
    if (health->credit)
        health->credit--;
    else
        health->pause_ms = MIN(MAX(2 * health->pause_ms, FIRST_PAUSE_MS), LONGEST_PAUSE_MS);
    health->probe_at = now + PROBE_MS;
    return true;
}
