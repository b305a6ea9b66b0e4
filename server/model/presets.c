#include "server/model/presets.h"

#include "base/io/http_client.h"
#include "base/json/fields.h"
#include "base/mem.h"

#include <string.h>

struct preset {
    const char *name;
    const struct provider *provider;
    const char *base_url;
    const char *key_variable;
    const char *key_header; /* NULL for a bearer token. */
    bool own_server;        /* Else the variable's key goes to the usual address alone. */
    bool one_model;         /* Requests need not name it. */
    int64_t context_tokens;
};

static const struct preset presets[] = {
    {"openai", &openai_provider, "https://api.openai.com/v1", .key_variable = "OPENAI_API_KEY"},
    {"anthropic", &anthropic_provider, "https://api.anthropic.com", "ANTHROPIC_API_KEY",
     .key_header = "x-api-key"},
    {"azure", &openai_provider, NULL, "AZURE_OPENAI_API_KEY", "api-key", .own_server = true},
    {"gemini", &openai_provider, "https://generativelanguage.googleapis.com/v1beta/openai",
     .key_variable = "GEMINI_API_KEY"},
    {"huggingface", &openai_provider, "https://router.huggingface.co/v1",
     .key_variable = "HF_TOKEN"},
    {"openrouter", &openai_provider, "https://openrouter.ai/api/v1",
     .key_variable = "OPENROUTER_API_KEY"},
    /* Past its smallest default context, Ollama drops old messages and says nothing. */
    {"ollama", &openai_provider, "http://127.0.0.1:11434/v1", "OLLAMA_API_KEY", .own_server = true,
     .context_tokens = 4096},
    {"vllm", &openai_provider, "http://127.0.0.1:8000/v1", "VLLM_API_KEY", .own_server = true,
     .one_model = true},
    {"llama.cpp", &openai_provider, "http://127.0.0.1:8080/v1", "LLAMA_API_KEY", .own_server = true,
     .one_model = true},
};

static bool ends_with(const char *url, const char *end)
{
    size_t len = strcspn(url, "?#"), end_len = strlen(end);

    while (len && url[len - 1] == '/')
        len--;
    return len >= end_len && strncmp(url + len - end_len, end, end_len) == 0;
}

/* Azure's dated API has the deployment in the path. Its v1 API takes it as the model. */
static char *azure_path(const char *url, const char *deployment, bool dated)
{
    if (strstr(url, "/openai/deployments/") || strstr(url, "/openai/v1"))
        return xstrdup(openai_provider.path);
    scoped_free char *escaped = url_escape(deployment);
    return xprintf("%s/%s%s%s", ends_with(url, "/openai") ? "" : "/openai",
                   dated ? "deployments/" : "v1", dated ? escaped : "", openai_provider.path);
}

static int read_url(struct model *model, const struct preset *preset, struct json config,
                    const char *path, struct error *err)
{
    scoped_free char *url = preset->base_url ? xstrdup(preset->base_url) : NULL;
    scoped_free char *version = NULL;
    bool azure = strcmp(preset->name, "azure") == 0;

    if ((!url && field_require(config, path, "base_url", err) < 0) ||
        field_secret(config, path, "base_url", &url, err) < 0 ||
        field_str(config, path, "api_version", &version, err) < 0)
        return -1;
    if (version && !azure)
        return error_field(err, "invalid_field", path, "api_version", "is only for azure");
    if (azure && !model->id)
        return field_require(config, path, "model", err);
    const char *usual = preset->provider->path;
    if (strncmp(usual, "/v1/", 4) == 0 && ends_with(url, "/v1"))
        usual += 3;
    scoped_free char *suffix =
        azure ? azure_path(url, model->id, version || strstr(url, "api-version=")) : xstrdup(usual);
    scoped_buf struct buf whole = {0};
    buf_puts(&whole, url);
    if (version) {
        scoped_free char *escaped = url_escape(version);
        buf_printf(&whole, "%capi-version=%s", strchr(url, '?') ? '&' : '?', escaped);
    }
    return endpoint_set_url(&model->endpoint, buf_str(&whole), suffix, path, "base_url", err);
}

static int read_key(struct model *model, const struct preset *preset, struct json config,
                    const char *path, struct error *err)
{
    const char *value = getenv(preset->key_variable);
    scoped_free char *implied = xprintf("{\"api_key\":{\"env\":\"%s\"}}", preset->key_variable);
    scoped_free char *key = NULL;

    if (!json_present(json_get(config, "api_key")) && value && *value &&
        (preset->own_server || !json_present(json_get(config, "base_url"))))
        config = (struct json){implied, strlen(implied)};
    if (field_secret(config, path, "api_key", &key, err) < 0)
        return -1;
    if (!key || !*key)
        return 0;
    scoped_free char *bearer = xprintf("Bearer %s", key);
    endpoint_set_header(&model->endpoint, preset->key_header ? preset->key_header : "Authorization",
                        preset->key_header ? key : bearer);
    secrets_add(&model->endpoint.secrets, key);
    return 0;
}

int preset_apply(struct model *model, struct json config, const char *path, struct error *err)
{
    const char *names[countof(presets) + 1] = {0};
    int index = 0;

    for (size_t i = 0; i < countof(presets); i++)
        names[i] = presets[i].name;
    if (field_choice(config, path, "provider", names, &index, err) < 0)
        return -1;
    const struct preset *preset = &presets[index];
    model->preset = preset->name;
    model->provider = preset->provider;
    model->context_tokens = preset->context_tokens;
    model->signs_calls = strcmp(preset->name, "gemini") == 0;
    /* Any server may stand behind a base_url of the first preset, which is the default. */
    model->needs_id =
        !preset->one_model && !(index == 0 && json_present(json_get(config, "base_url")));
    endpoint_set_header(&model->endpoint, "Content-Type", "application/json");
    if (read_url(model, preset, config, path, err) < 0 ||
        read_key(model, preset, config, path, err) < 0)
        return -1;
    if (preset->provider == &anthropic_provider)
        endpoint_set_header(&model->endpoint, "anthropic-version", "2023-06-01");
    return endpoint_read_headers(&model->endpoint, config, path, err);
}
