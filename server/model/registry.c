#include "server/model/registry.h"

#include "base/crypto.h"
#include "base/env.h"
#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/log.h"
#include "base/mem.h"
#include "server/model/cloud/google_token.h"
#include "server/model/cost.h"
#include "server/model/presets.h"

#include <string.h>

#define DEFAULT_TIMEOUT_SECONDS 600
#define DEFAULT_RETRIES 4
#define DEFAULT_OUTAGE_WAIT_SECONDS 3600
#define MAX_OUTAGE_WAIT_SECONDS 2592000
#define HF_ROUTER "https://router.huggingface.co/"
#define HOW_TO_NAME_ONE                                                                  \
    "pass --model, with OPENAI_BASE_URL, OPENAI_API_KEY, ANTHROPIC_API_KEY or HF_TOKEN " \
    "in the environment"

static int read_settings(struct model *model, struct json config, const char *path,
                         struct error *err)
{
    double seconds = DEFAULT_TIMEOUT_SECONDS, temperature = 0;
    int64_t max_tokens = 0;
    struct json extra = {0};

    model->max_retries = DEFAULT_RETRIES;
    model->outage_wait_seconds = DEFAULT_OUTAGE_WAIT_SECONDS;
    model->native_tools = true;
    if (field_bool(config, path, "native_tools", &model->native_tools, err) < 0 ||
        field_int(config, path, "context_tokens", 256, INT32_MAX, &model->context_tokens, err) <
            0 ||
        price_read(&model->price, config, path, err) < 0 ||
        field_str(config, path, "fallback", &model->fallback_name, err) < 0 ||
        field_int(config, path, "max_concurrency", 1, 1000000, &model->gate.max_concurrency, err) <
            0 ||
        field_double(config, path, "requests_per_minute", 0.01, 1e9, &model->gate.per_minute, err) <
            0 ||
        field_int(config, path, "max_tokens", 1, INT32_MAX, &max_tokens, err) < 0 ||
        field_double(config, path, "temperature", 0, 100, &temperature, err) < 0 ||
        field_get(config, path, "extra_body", JSON_OBJECT, &extra, err) < 0 ||
        field_double(config, path, "timeout_seconds", 0.01, 86400, &seconds, err) < 0 ||
        field_double(config, path, "outage_wait_seconds", 0, MAX_OUTAGE_WAIT_SECONDS,
                     &model->outage_wait_seconds, err) < 0 ||
        field_int(config, path, "max_retries", 0, 100, &model->max_retries, err) < 0)
        return -1;
    for (const char *const *key = FIELDS("model", "messages", "system", "tools"); *key; key++)
        if (json_get(extra, *key).text)
            return error_field(err, "invalid_field", path, "extra_body", "may not set \"%s\"",
                               *key);
    model->timeout_ms = (int64_t)(seconds * 1000);
    buf_add(&model->config, config.text, config.len);
    model->provider->configure(model, config);
    return 0;
}

/* `id`, unless NULL, replaces the configuration's "model". */
static int add_model(struct models *models, const char *name, struct json config, const char *id,
                     struct error *err)
{
    scoped_free char *path = xprintf("models.%s", name);

    if (map_get(&models->by_name, name))
        return error_field(err, "duplicate_field", path, NULL, "appears twice");
    struct model *model = xnew(struct model, .name = xstrdup(name));
    *array_push(models->all, models->count) = model;
    map_put(&models->by_name, name, model);
    if (fields_check(config, path,
                     FIELDS("provider", "base_url", "model", "api_key", "headers", "max_tokens",
                            "temperature", "extra_body", "timeout_seconds", "max_retries",
                            "native_tools", "context_tokens", "price", "api_version", "fallback",
                            "max_concurrency", "requests_per_minute", "outage_wait_seconds", "api",
                            "region", "aws", "project", "credentials"),
                     err) < 0 ||
        field_str(config, path, "model", &model->id, err) < 0)
        return -1;
    if (id) {
        free(model->id);
        model->id = xstrdup(id);
    }
    if (preset_apply(model, config, path, err) < 0 || read_settings(model, config, path, err) < 0)
        return -1;
    if (!model->id && model->needs_id)
        return field_require(config, path, "model", err);
    return 0;
}

/* An empty variable counts as unset. */
static int add_from_environment(struct models *models, const char *id, struct error *err)
{
    const char *url = env_get("OPENAI_BASE_URL");
    const char *key = env_get("OPENAI_API_KEY") ? "OPENAI_API_KEY" : NULL;
    scoped_buf struct buf config = {0};

    if (!key && env_get("HF_TOKEN") && (!url || strncmp(url, HF_ROUTER, strlen(HF_ROUTER)) == 0)) {
        key = "HF_TOKEN";
        url = url ? url : HF_ROUTER "v1";
    }
    bool anthropic = env_get("ANTHROPIC_API_KEY") && !env_get("OPENAI_BASE_URL") &&
                     (!key || (id && strncmp(id, "claude", 6) == 0));
    const char *url_variable = anthropic ? "ANTHROPIC_BASE_URL" : "OPENAI_BASE_URL";
    if (anthropic) {
        key = "ANTHROPIC_API_KEY";
        url = env_get(url_variable);
    }
    if (!url && !key)
        return 0;
    if (!id && !env_get("OPENAI_BASE_URL")) {
        log_warn(NULL, "%s is set, but no model is named: pass --model", key);
        return 0;
    }
    json_open(&config, NULL, '{');
    json_put_str(&config, "provider", anthropic ? "anthropic" : "openai");
    json_put_str(&config, "base_url", url);
    if (key) {
        json_open(&config, "api_key", '{');
        json_put_str(&config, "env", key);
        json_close(&config, '}');
    }
    json_close(&config, '}');
    if (add_model(models, "default", json_of(&config), id, err) == 0)
        return 0;
    const char *culprit = strstr(err->field, "base_url") ? url_variable : key;
    return error_set(err, ERR_INVALID, err->code, "%s%s", culprit,
                     err->message + strlen(err->field));
}

static int add_default(struct models *models, struct json config, const char *flag,
                       struct error *err)
{
    struct json configured = json_get(config, "default");
    const char *id = flag;

    if (!id && !json_present(configured))
        id = env_get("REPRISE_MODEL") ? env_get("REPRISE_MODEL") : env_get("OPENAI_MODEL");
    if (id && json_present(json_get(config, id))) {
        struct model *original = map_get(&models->by_name, id);
        if (add_model(models, "default", json_get(config, id), NULL, err) < 0)
            return -1;
        models->all[models->count - 1]->alias_of = original;
        return 0;
    }
    if (json_present(configured))
        return add_model(models, "default", configured, id, err);
    if (add_from_environment(models, id, err) < 0)
        return -1;
    if (flag && !map_get(&models->by_name, "default"))
        return error_set(err, ERR_INVALID, "unknown_model",
                         "--model %s: nothing says where that model is; set OPENAI_BASE_URL, "
                         "OPENAI_API_KEY, ANTHROPIC_API_KEY or HF_TOKEN",
                         flag);
    return 0;
}

static int link_fallbacks(struct models *models, struct error *err)
{
    for (size_t i = 0; i < models->count; i++) {
        struct model *model = models->all[i];
        /* --model has displaced the default that this one fell back on. */
        const struct model *usual = map_get(&models->by_name, "default");
        bool displaced = usual && usual->alias_of && (model == usual || model == usual->alias_of);
        if (!model->fallback_name || (displaced && strcmp(model->fallback_name, "default") == 0))
            continue;
        scoped_free char *path = xprintf("models.%s", model->name);
        model->fallback = map_get(&models->by_name, model->fallback_name);
        if (!model->fallback)
            return error_field(err, "unknown_model", path, "fallback",
                               "no model is configured as \"%s\"", model->fallback_name);
        for (const struct model *next = model->fallback; next; next = next->fallback)
            if (next == model)
                return error_field(err, "invalid_field", path, "fallback",
                                   "leads back to this model");
    }
    return 0;
}

/* A request must suit whichever model answers it, so the fallbacks count too. */
static void describe(const struct model *model, struct buf *out)
{
    bool native_tools = true, priced = true;
    int64_t context = 0;
    scoped_buf struct buf places = {0};
    char digest[DIGEST_SIZE];

    json_open(out, model->name, '{');
    for (const struct model *next = model; next; next = next->fallback) {
        native_tools &= next->native_tools;
        priced &= next->price.known;
        buf_printf(&places, "%s %s\n", next->endpoint.url, next->id ?: "");
        if (next->context_tokens && (!context || next->context_tokens < context))
            context = next->context_tokens;
    }
    json_put_str(out, "provider", model->preset->name);
    json_put_str(out, "model", model->id ? model->id : "");
    /* A digest, since a URL may hold a secret. */
    sha256_hex(places.data, places.len, digest);
    json_put_str(out, "endpoint", digest);
    json_put_bool(out, "native_tools", native_tools);
    json_put_bool(out, "priced", priced);
    json_put_double(out, "outage_wait_seconds", model->outage_wait_seconds);
    if (context)
        json_put_int(out, "context_tokens", context);
    else
        json_put_null(out, "context_tokens");
    json_close(out, '}');
}

static int add_all(struct models *models, struct json config, const char *flag, struct error *err)
{
    int defaults = 0;

    if (json_present(config) && json_type(config) != JSON_OBJECT)
        return error_field(err, "invalid_field", NULL, "models", "expected an object, not %s",
                           json_type_name(json_type(config)));
    json_each_member (key, item, config) {
        scoped_free char *name = json_strdup(key);
        if (strcmp(name, "default") == 0)
            defaults++;
        else if (add_model(models, name, item, NULL, err) < 0)
            return -1;
    }
    if (defaults > 1)
        return error_field(err, "duplicate_field", "models", "default", "appears twice");
    return add_default(models, config, flag, err);
}

struct models *models_new(struct event_base *base, struct http_client *client, struct json config,
                          const char *model_flag, struct error *err)
{
    struct models *models = xalloc(sizeof(*models));
    struct buf *out = &models->description;

    models->base = base;
    models->client = client;
    if (add_all(models, config, model_flag && *model_flag ? model_flag : NULL, err) < 0 ||
        link_fallbacks(models, err) < 0) {
        models_free(models);
        return NULL;
    }
    json_open(out, NULL, '{');
    for (size_t i = 0; i < models->count; i++)
        describe(models->all[i], out);
    json_close(out, '}');
    return models;
}

void models_free(struct models *models)
{
    if (!models)
        return;
    for (size_t i = 0; i < models->count; i++) {
        struct model *model = models->all[i];
        endpoint_free(&model->endpoint);
        google_token_free(model->google);
        free(model->aws.scope);
        free(model->aws.key_id);
        free(model->aws.secret);
        free(model->other_url);
        buf_free(&model->config);
        buf_free(&model->parameters);
        gate_free(&model->gate);
        free(model->fallback_name);
        free(model->name);
        free(model->id);
        free(model);
    }
    free(models->all);
    map_free(&models->by_name);
    buf_free(&models->description);
    free(models);
}

bool models_are_busy(const struct models *models)
{
    return models->calls > 0;
}

struct json models_describe(const struct models *models)
{
    return json_of(&models->description);
}

struct model *models_find(const struct models *models, const char *name, struct error *err)
{
    struct model *model = map_get(&models->by_name, name);

    if (!model)
        error_set(err, ERR_INVALID, "unknown_model", "no model is configured as \"%s\"%s", name,
                  strcmp(name, "default") == 0 ? "; " HOW_TO_NAME_ONE : "");
    return model;
}
