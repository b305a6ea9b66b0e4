#include "server/policy/tool_outcome.h"

#include "base/mem.h"

#include <stdio.h>
#include <string.h>

void credential_names_add(struct credential_names *names, const char *name)
{
    scoped_free char *all = xprintf(" %s ", names->text), *one = xprintf(" %s ", name);
    size_t len = strlen(names->text);

    if (!strstr(all, one) && len + strlen(one) <= sizeof(names->text))
        snprintf(names->text + len, sizeof(names->text) - len, "%s%s", len ? " " : "", name);
}

enum write_outcome write_outcome_of_status(int http_status, bool through_egress)
{
    if (http_status / 100 == 2 || (through_egress && http_status >= 301 && http_status <= 303))
        return WRITE_DONE;
    if (http_status / 100 == 4 || http_status == 501 || http_status == 307 || http_status == 308)
        return WRITE_REFUSED;
    return WRITE_UNKNOWN;
}

enum write_outcome write_outcome_of(const struct tool_outcome *outcome,
                                    const struct write_settings *settings)
{
    json_each (status, settings->refusal_statuses)
        if (outcome->http_status >= 300 && json_int(status, 0) == outcome->http_status)
            return WRITE_REFUSED;
    return outcome->own_error && settings->errors_in_doubt ? WRITE_UNKNOWN : outcome->write;
}

enum tool_status tool_status_of(const struct tool_outcome *outcome,
                                const struct write_settings *settings)
{
    if (outcome->status != TOOL_UNKNOWN || write_outcome_of(outcome, settings) != WRITE_REFUSED)
        return outcome->status;
    return outcome->result.text ? TOOL_SUCCEEDED : TOOL_FAILED;
}
