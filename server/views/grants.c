#include "server/views/grants.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "server/policy/exchange.h"

static void put_mount(struct buf *out, const char *path, const char *access)
{
    json_open(out, NULL, '{');
    json_put_str(out, "path", path);
    json_put_str(out, "access", access);
    json_close(out, '}');
}

static void put_list(struct buf *out, const char *key, struct json list)
{
    json_put(out, key, json_present(list) ? list : JSON_LITERAL("[]"));
}

void grants_write(struct buf *out, const char *key, const struct record *record)
{
    struct json policy = json_get(record->agent, "policy");

    json_open(out, key, '{');
    json_open(out, "tools", '[');
    json_each (tool, record->tools) {
        json_put_except(out, NULL, tool, FIELDS("parameters", "source"));
    }
    json_close(out, ']');
    put_list(out, "hosts", json_get(policy, "allow_hosts"));
    put_list(out, "secrets", json_get(record->agent, "secrets"));
    json_open(out, "mounts", '[');
    put_mount(out, "/usr", "read");
    if (json_present(json_get(json_get(record->created, "runtime"), "digest")))
        put_mount(out, "/opt/runtime", "read");
    if (json_at(json_get(record->created, "inputs"), 0).text)
        put_mount(out, "/inputs", "read");
    put_mount(out, "/workspace", "write");
    put_mount(out, "/outputs", "write");
    put_mount(out, "/tmp", "write");
    put_mount(out, "/dev/shm", "write");
    json_close(out, ']');
    json_put_except(out, "limits", policy, FIELDS("allow_hosts"));
    json_close(out, '}');
}

enum use {
    USED_TOOL,
    USED_HOST,
    USED_DENIED
};

static enum use use_of(const struct call *call)
{
    if (call->status == CALL_DENIED || call->status == CALL_REJECTED)
        return USED_DENIED;
    return exchange_is_target(call->target) ? USED_HOST : USED_TOOL;
}

void grants_write_used(struct buf *out, const char *key, const struct call *calls, int count)
{
    static const char *const names[] = {"tools", "hosts", "denied"};

    json_open(out, key, '{');
    for (size_t use = 0; use < countof(names); use++) {
        scoped_map struct map seen = {0};
        json_open(out, names[use], '[');
        for (int i = 0; i < count; i++) {
            const struct call *call = &calls[i];
            scoped_free char *target = json_strdup(call->target);
            if (use_of(call) == use && map_count_up(&seen, target) == 1)
                json_put_str(out, NULL, target);
        }
        json_close(out, ']');
    }
    json_close(out, '}');
}
