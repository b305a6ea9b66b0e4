#include "server/config.h"

#include "base/env.h"
#include "base/file.h"
#include "base/io/endpoint.h"
#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "server/policy/rules/rules.h"
#include "server/sandbox/recipe.h"
#include "storage/credentials/key.h"
#include "storage/directory/directory.h"
#include "storage/shared_keys.h"

#include <errno.h>
#include <pwd.h>
#include <string.h>
#include <unistd.h>

#define MAX_FILE (16 * MIB)
#define DEFAULT_ACTIVE_RUNS 256
#define MAX_ACTIVE_RUNS 100000
#define MAX_DRAIN_SECONDS 86400
#define MAX_RETENTION_DAYS 36500
#define DEFAULT_KEEP_SECONDS 900
#define DEFAULT_KEEP_MB 1024
#define MAX_KEEP_SECONDS 2592000
#define MAX_KEEP_MB 16777216
#define DEFAULT_CREDENTIAL_SECONDS 3600
#define MAX_CREDENTIAL_SECONDS 31536000
#define KEY_VARIABLE "REPRISE_API_KEY"

static int read_keep(struct json root, struct config *config, struct error *err)
{
    struct json keep = {0};

    config->keep_seconds = DEFAULT_KEEP_SECONDS;
    config->keep_mb = DEFAULT_KEEP_MB;
    if (field_get(root, "", "keep", JSON_OBJECT, &keep, err) < 0 ||
        fields_check(keep, "keep", FIELDS("idle_seconds", "memory_mb"), err) < 0 ||
        field_int(keep, "keep", "idle_seconds", 0, MAX_KEEP_SECONDS, &config->keep_seconds, err) <
            0)
        return -1;
    return field_int(keep, "keep", "memory_mb", 0, MAX_KEEP_MB, &config->keep_mb, err);
}

static int read_credential_settings(struct json root, struct config *config, struct error *err)
{
    config->credential_retention_seconds = DEFAULT_CREDENTIAL_SECONDS;
    if (field_get(root, "", "oauth_clients", JSON_OBJECT, &config->oauth_clients, err) < 0 ||
        field_int(root, "", "credential_retention_seconds", 0, MAX_CREDENTIAL_SECONDS,
                  &config->credential_retention_seconds, err) < 0 ||
        field_secret(root, "", "credential_key", &config->credential_key, err) < 0)
        return -1;
    if (config->credential_key && strlen(config->credential_key) < CREDENTIAL_KEY_SHORTEST)
        return error_field(err, "invalid_field", "", "credential_key",
                           "expected at least %d random characters", CREDENTIAL_KEY_SHORTEST);
    return 0;
}

static int read_public_url(struct json root, struct config *config, struct error *err)
{
    scoped_endpoint struct endpoint checked = {0};

    if (field_str(root, "", "public_url", &config->public_url, err) < 0)
        return -1;
    char *url = config->public_url;
    if (!url)
        return 0;
    if (endpoint_set_url(&checked, url, "", "", "public_url", err) < 0)
        return -1;
    if (strpbrk(url, "?#@"))
        return error_field(err, "invalid_field", "", "public_url",
                           "may have a path, but no query, fragment or password");
    for (char *end = url + strlen(url); end[-1] == '/';)
        *--end = '\0';
    return 0;
}

/* Other MCP clients' names for the section are taken too, so that it can be pasted. */
static int read_mcp_servers(struct json root, struct config *config, struct error *err)
{
    static const char *const names[] = {"mcp_servers", "mcpServers", "servers"};

    json_open(&config->all_servers, NULL, '{');
    for (size_t i = 0; i < countof(names); i++) {
        struct json section = {0};
        if (field_get(root, "", names[i], JSON_OBJECT, &section, err) < 0)
            return -1;
        json_put_members(&config->all_servers, section, NULL);
    }
    json_close(&config->all_servers, '}');
    config->mcp_servers = json_of(&config->all_servers);
    return 0;
}

static int read_sections(struct json root, struct config *config, struct error *err)
{
    const char *const *known = FIELDS(
        "models", "tools", "mcp_servers", "secrets", "sandbox", "runtimes", "corpora", "projects",
        "webhooks", "otlp", "policy_ceiling", "max_active_runs", "tls", "log_level",
        "drain_seconds", "retention_days", "keep", "oauth_clients", "credential_retention_seconds",
        "credential_key", "public_url", "rules", "mcpServers", "servers", "inputs", "$schema");
    int64_t active = DEFAULT_ACTIVE_RUNS;
    struct json ceiling = {0}, runtimes = {0};

    if (fields_check(root, "", known, err) < 0 || read_keep(root, config, err) < 0 ||
        read_credential_settings(root, config, err) < 0 || read_public_url(root, config, err) < 0 ||
        field_get(root, "", "models", JSON_OBJECT, &config->models, err) < 0 ||
        field_get(root, "", "tools", JSON_OBJECT, &config->tools, err) < 0 ||
        read_mcp_servers(root, config, err) < 0 ||
        field_get(root, "", "secrets", JSON_OBJECT, &config->secrets, err) < 0 ||
        field_get(root, "", "sandbox", JSON_OBJECT, &config->sandbox, err) < 0 ||
        field_get(root, "", "runtimes", JSON_OBJECT, &runtimes, err) < 0 ||
        recipes_read(runtimes, &config->recipes, err) < 0 ||
        field_get(root, "", "projects", JSON_OBJECT, &config->projects, err) < 0 ||
        field_get(root, "", "corpora", JSON_OBJECT, &config->corpora, err) < 0 ||
        field_get(root, "", "webhooks", JSON_OBJECT, &config->webhooks, err) < 0 ||
        rules_check(root, "", err) < 0 ||
        field_get(root, "", "rules", JSON_ARRAY, &config->rules, err) < 0 ||
        field_get(root, "", "otlp", JSON_OBJECT, &config->otlp, err) < 0 ||
        field_get(root, "", "policy_ceiling", JSON_OBJECT, &ceiling, err) < 0 ||
        field_get(root, "", "tls", JSON_OBJECT, &config->tls, err) < 0 ||
        field_choice(root, "", "log_level", FIELDS("info", "warn", "error"), &config->log_level,
                     err) < 0 ||
        field_int(root, "", "drain_seconds", 0, MAX_DRAIN_SECONDS, &config->drain_seconds, err) <
            0 ||
        field_int(root, "", "retention_days", 1, MAX_RETENTION_DAYS, &config->retention_days, err) <
            0 ||
        field_int(root, "", "max_active_runs", 1, MAX_ACTIVE_RUNS, &active, err) < 0)
        return -1;
    config->max_active_runs = (int)active;
    return policy_read_ceiling(ceiling, &config->ceiling, err);
}

int config_load(const char *path, struct config *config, struct error *err)
{
    if (path) {
        config->path = xstrdup(path);
        if (file_read(path, MAX_FILE, &config->text, err) < 0)
            return -1;
        if (json_parse(buf_str(&config->text), config->text.len, &config->root, err) < 0)
            return config_blame(config, err);
    }
    return read_sections(config->root, config, err) < 0 ? config_blame(config, err) : 0;
}

void config_free(struct config *config)
{
    free(config->path);
    free(config->credential_key);
    free(config->public_url);
    buf_free(&config->text);
    buf_free(&config->all_servers);
    buf_free(&config->recipes);
    *config = (struct config){0};
}

int config_blame(const struct config *config, struct error *err)
{
    const struct error found = *err;

    if (config->path)
        error_set(err, err->kind, err->code, "%s: %s", config->path, found.message);
    memcpy(err->field, found.field, sizeof(err->field));
    return -1;
}

/* Steps into the member or the item that `*path` starts with. A name may hold dots. */
static struct json step_into(struct json value, const char **path, const char **place)
{
    struct json found = {0};
    size_t longest = 0;
    char *end;

    *path += **path == '.';
    if (json_type(value) == JSON_ARRAY) {
        found = json_at(value, strtoul(*path + (**path == '['), &end, 10));
        if (end == *path || !found.text)
            return (struct json){0};
        *path = end + (*end == ']');
        *place = found.text;
        return found;
    }
    json_each_member (key, member, value) {
        scoped_free char *name = json_strdup(key);
        size_t len = strlen(name);
        if (len && len >= longest && strncmp(*path, name, len) == 0 && strchr(".[", (*path)[len])) {
            longest = len;
            found = member;
            *place = key.text;
        }
    }
    *path += longest;
    return found;
}

void config_name_line(const struct config *config, struct error *err)
{
    const char *path = err->field, *place = NULL;
    int line = 1;

    for (struct json value = config->root; value.text && *path;)
        value = step_into(value, &path, &place);
    if (!place)
        return;
    for (const char *at = config->text.data; at < place; at++)
        line += *at == '\n';
    error_set(err, err->kind, err->code, "%.1000s (line %d)", err->message, line);
}

char *config_default_data_directory(struct error *err)
{
    const char *chosen = env_get("REPRISE_DATA");
    const char *shared = env_get("XDG_DATA_HOME");
    const char *home = env_get("HOME");

    if (chosen)
        return xstrdup(chosen);
    if (shared)
        return xprintf("%s/reprise", shared);
    if (!home) {
        const struct passwd *user = getpwuid(getuid());
        home = user ? user->pw_dir : NULL;
    }
    if (home)
        return xprintf("%s/.local/share/reprise", home);
    error_set(err, ERR_INVALID, "missing_field",
              "there is no home directory to keep data in; set REPRISE_DATA");
    return NULL;
}

char *config_admin_key_path(const char *data_directory)
{
    return xprintf("%s/" ADMIN_KEY_FILE, data_directory);
}

/* Reads the key by the rules of any other secret. `kind` is "env" or "file". */
static char *read_key(const char *kind, const char *source, struct error *err)
{
    scoped_buf struct buf wrapper = {0};
    char *key = NULL;

    json_open(&wrapper, NULL, '{');
    json_open(&wrapper, "key", '{');
    json_put_str(&wrapper, kind, source);
    json_close(&wrapper, '}');
    json_close(&wrapper, '}');
    if (field_secret(json_of(&wrapper), "", "key", &key, err) < 0) {
        error_set(err, err->kind, err->code, "%s: %s", source, err->message);
        return NULL;
    }
    if (*key)
        return key;
    free(key);
    error_set(err, ERR_INVALID, "invalid_field", "%s: the key is blank", source);
    return NULL;
}

const char *config_database_url(void)
{
    return env_get(DATABASE_URL_VARIABLE);
}

bool config_has_admin_key(void)
{
    return env_get(KEY_VARIABLE) != NULL;
}

char *config_admin_key(const char *data_directory, struct error *err)
{
    if (config_has_admin_key())
        return read_key("env", KEY_VARIABLE, err);
    scoped_free char *path = config_admin_key_path(data_directory);
    if (access(path, F_OK) == 0 || errno != ENOENT)
        return read_key("file", path, err);
    error_set(err, ERR_NOT_FOUND, "not_found", KEY_VARIABLE " is not set, and %s does not exist",
              path);
    return NULL;
}

static int read_optional_key(const char *variable, char **key, struct error *err)
{
    if (!env_get(variable))
        return 0;
    *key = read_key("env", variable, err);
    return *key ? 0 : -1;
}

int config_key_secrets(const char *data_directory, struct key_secrets *secrets, struct error *err)
{
    secrets->admin_key = config_admin_key(data_directory, err);
    if (!secrets->admin_key && err->kind == ERR_NOT_FOUND)
        return error_set(
            err, err->kind, err->code,
            "servers that share a database need the same administrator's key; set " KEY_VARIABLE
            ", for example to what `openssl rand -hex 32` prints");
    if (!secrets->admin_key || read_optional_key(SECRET_VARIABLE, &secrets->secret, err) < 0 ||
        read_optional_key(PREVIOUS_KEY_VARIABLE, &secrets->previous_admin_key, err) < 0)
        return -1;
    return read_optional_key(PREVIOUS_SECRET_VARIABLE, &secrets->previous_secret, err);
}
