#include "server/policy/write_settings.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/map.h"
#include "base/mem.h"
#include "server/policy/hosts.h"
#include "server/schema/schema.h"

#include <string.h>

#define MAX_IDENTITY_NAMES 32
#define MAX_REFUSAL_STATUSES 300
#define WINDOW "idempotency_window_seconds"
#define USUAL_WINDOW_SECONDS (23 * 3600.0) /* Most services keep a key for 24 hours. */
#define LONGEST_WINDOW_SECONDS (3650 * 86400.0)

static int check_identity(struct json names, struct json parameters, const char *path,
                          struct error *err)
{
    scoped_free char *inner = xprintf("%s.identity", path);
    scoped_buf struct buf as_arguments = {0};
    scoped_map struct map seen = {0};

    if (json_count(names) > MAX_IDENTITY_NAMES)
        return error_field(err, "invalid_field", path, "identity", "has more than %d names",
                           MAX_IDENTITY_NAMES);
    json_open(&as_arguments, NULL, '{');
    json_each (item, names) {
        scoped_free char *name = json_strdup(item);
        if (!name || !*name)
            return error_field(err, "invalid_field", path, "identity",
                               "expected names, such as [\"order\"]");
        if (map_count_up(&seen, name) > 1)
            return error_field(err, "invalid_field", path, "identity", "names \"%.100s\" twice",
                               name);
        json_put_null(&as_arguments, name);
    }
    json_close(&as_arguments, '}');
    if (!json_count(names) || !json_present(parameters))
        return 0;
    return schema_check_names(parameters, json_of(&as_arguments), inner, err);
}

static int check_statuses(struct json statuses, const char *path, struct error *err)
{
    bool valid = json_count(statuses) <= MAX_REFUSAL_STATUSES;

    json_each (status, statuses)
        valid &= json_int(status, 0) >= 300 && json_int(status, 0) <= 599;
    if (!valid)
        return error_field(err, "invalid_field", path, "refusal_statuses",
                           "expected HTTP statuses from 300 to 599, such as [503]");
    return 0;
}

int write_settings_check(struct json object, struct json parameters, const char *path,
                         struct error *err)
{
    struct json identity = {0}, statuses = {0};
    int in_project = 0;
    double seconds = 0;
    bool flag = false;

    if (field_get(object, path, "identity", JSON_ARRAY, &identity, err) < 0 ||
        check_identity(identity, parameters, path, err) < 0 ||
        field_choice(object, path, "identity_scope", FIELDS("family", "project"), &in_project,
                     err) < 0 ||
        field_get(object, path, "refusal_statuses", JSON_ARRAY, &statuses, err) < 0 ||
        check_statuses(statuses, path, err) < 0 ||
        field_bool(object, path, "errors_in_doubt", &flag, err) < 0 ||
        field_bool(object, path, "idempotent", &flag, err) < 0 ||
        field_double(object, path, WINDOW, 0, LONGEST_WINDOW_SECONDS, &seconds, err) < 0)
        return -1;
    if (in_project && !json_count(identity))
        return error_field(err, "invalid_field", path, "identity_scope",
                           "\"project\" needs an identity, which says when two runs' writes are "
                           "the same one");
    return 0;
}

void write_settings_put(struct buf *out, struct json object)
{
    for (const char *const *name = FIELDS(WRITE_SETTING_FIELDS); *name; name++) {
        scoped_buf struct buf one_line = {0};
        if (!json_present(json_get(object, *name)))
            continue;
        json_minify(&one_line, json_get(object, *name));
        json_put(out, *name, json_of(&one_line));
    }
}

/* Where settings are looked up: in a tool's definition, or else in two lists of hosts. */
struct source {
    struct json definition, ceiling, hosts;
    struct host_port to;
    char method[METHOD_SIZE];
};

static struct json look_up(const struct source *source, const char *name)
{
    if (source->definition.text)
        return json_get(source->definition, name);
    struct json value = hosts_setting(source->ceiling, &source->to, source->method, name);
    return value.text ? value : hosts_setting(source->hosts, &source->to, source->method, name);
}

static struct write_settings settings_from(const struct source *source)
{
    struct json identity = look_up(source, "identity");
    double seconds = json_double(look_up(source, WINDOW), USUAL_WINDOW_SECONDS);
    bool declared = json_type(identity) == JSON_ARRAY && json_count(identity);

    return (struct write_settings){
        .identity = declared ? identity : (struct json){0},
        .project_scope = declared && json_is(look_up(source, "identity_scope"), "project"),
        .idempotent = json_true(look_up(source, "idempotent")),
        /* What an imported run has pinned was never checked. */
        .window_ms =
            seconds >= 0 && seconds <= LONGEST_WINDOW_SECONDS ? (int64_t)(seconds * 1000) : 0,
        .refusal_statuses = look_up(source, "refusal_statuses"),
        .errors_in_doubt = json_true(look_up(source, "errors_in_doubt")),
    };
}

struct write_settings write_settings_of_tool(struct json pinned, struct json today)
{
    struct write_settings settings = settings_from(&(struct source){.definition = today});

    settings.idempotent &= json_true(json_get(pinned, "idempotent"));
    return settings;
}

struct write_settings write_settings_of_host(struct json target, struct json arguments,
                                             struct json hosts, struct json ceiling)
{
    scoped_free char *origin = json_strdup(target);
    const char *slashes = origin ? strstr(origin, "://") : NULL;
    struct source source = {.ceiling = ceiling, .hosts = hosts};

    if (!slashes || !host_port_parse(slashes + 3, strlen(slashes + 3), &source.to))
        return settings_from(&(struct source){0});
    if (!source.to.port)
        source.to.port = strncmp(origin, "https:", strlen("https:")) == 0 ? 443 : 80;
    json_copy(json_get(arguments, "method"), source.method, sizeof(source.method));
    return settings_from(&source);
}
