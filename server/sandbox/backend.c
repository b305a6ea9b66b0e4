#include "server/sandbox/backend.h"

#include "base/text.h"

#include <inttypes.h>

#define MAX_ERROR_TEXT 500

void cpu_meter_add(struct cpu_meter *meter, double total_seconds)
{
    if (meter->sample_is_current)
        meter->charged += total_seconds - meter->sample;
    meter->sample = total_seconds;
    meter->sample_is_current = true;
}

void backend_explain_memory(struct error *why, const struct sandbox_spec *spec)
{
    error_set(why, ERR_TOO_LARGE, "memory_limit",
              "the sandbox ran out of memory (memory_mb is %" PRId64 ")", spec->memory_mb);
}

void backend_explain_death(struct error *why, const char *errors, size_t len)
{
    scoped_buf struct buf visible = {0};
    scoped_buf struct buf complaint = {0};

    while (len > 0 && (errors[len - 1] == '\n' || errors[len - 1] == '.'))
        len--;
    text_visible(&visible, errors, len);
    text_shorten(&complaint, buf_str(&visible), visible.len, MAX_ERROR_TEXT);
    error_set(why, ERR_INTERNAL, "worker_died", "%s", buf_str(&complaint));
}
