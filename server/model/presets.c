#include "server/model/presets.h"

#include "base/env.h"
#include "base/json/fields.h"
#include "base/mem.h"
#include "server/model/cloud/clouds.h"

#include <string.h>

#define CLAUDE (QUIRK_BOUND_THINKING | QUIRK_IMAGE_LIMITS)
#define BEDROCK                                                                       \
    .provider = &anthropic_provider, .key_variable = "AWS_BEARER_TOKEN_BEDROCK",      \
    .own_server = true, .quirks = CLAUDE | QUIRK_PLAIN_IDS, .locate = bedrock_locate, \
    .fields = FIELDS("region", "aws")

/* The first is the default. A new service needs a row here and in docs/reference/agents/models.md,
 * and perhaps its words for errors in wording.c. */
/* clang-format off */
static const struct preset presets[] = {
    {"openai", &openai_provider, "https://api.openai.com/v1", "OPENAI_API_KEY"},
    {"anthropic", &anthropic_provider, "https://api.anthropic.com", "ANTHROPIC_API_KEY",
     .key_header = "x-api-key", .quirks = CLAUDE | QUIRK_PLAIN_IDS},
    {"azure", &openai_provider, NULL, "AZURE_OPENAI_API_KEY", .key_header = "api-key",
     .own_server = true, .locate = azure_locate, .fields = FIELDS("api_version")},
    {"bedrock", BEDROCK, .aws_service = "bedrock-mantle",
     .aws_url = "https://bedrock-mantle.*.api.aws/anthropic"},
    {"bedrock-runtime", BEDROCK, .aws_service = "bedrock",
     .aws_url = "https://bedrock-runtime.*.amazonaws.com/anthropic"},
    {"vertex", &anthropic_provider, .quirks = CLAUDE | QUIRK_PLAIN_IDS, .locate = vertex_locate,
     .fields = FIELDS("region", "project", "credentials"), .body_version = "vertex-2023-10-16"},
    {"gemini", &openai_provider, "https://generativelanguage.googleapis.com/v1beta/openai",
     "GEMINI_API_KEY", .quirks = QUIRK_SIGNED_CALLS},
    {"deepseek", &openai_provider, "https://api.deepseek.com/v1", "DEEPSEEK_API_KEY"},
    {"groq", &openai_provider, "https://api.groq.com/openai/v1", "GROQ_API_KEY"},
    {"huggingface", &openai_provider, "https://router.huggingface.co/v1", "HF_TOKEN"},
    {"mistral", &openai_provider, "https://api.mistral.ai/v1", "MISTRAL_API_KEY",
     .quirks = QUIRK_STRICT_TURNS},
    {"openrouter", &openai_provider, "https://openrouter.ai/api/v1", "OPENROUTER_API_KEY",
     .quirks = QUIRK_CACHE_ON_REQUEST},
    {"together", &openai_provider, "https://api.together.xyz/v1", "TOGETHER_API_KEY"},
    {"xai", &openai_provider, "https://api.x.ai/v1", "XAI_API_KEY"},
    /* Past its smallest default context, Ollama drops old messages and says nothing. */
    {"ollama", &openai_provider, "http://127.0.0.1:11434/v1", "OLLAMA_API_KEY", .own_server = true,
     .context_tokens = 4096},
    {"vllm", &openai_provider, "http://127.0.0.1:8000/v1", "VLLM_API_KEY", .own_server = true,
     .one_model = true},
    {"llama.cpp", &openai_provider, "http://127.0.0.1:8080/v1", "LLAMA_API_KEY", .own_server = true,
     .one_model = true},
};
/* clang-format on */

/* Quirks that a model brings to whoever serves it, by a part of its name. */
static const struct {
    const char *const *names;
    unsigned quirks;
} families[] = {
    {FIELDS("claude", "anthropic/"), CLAUDE | QUIRK_CACHE_NEEDS_MARKS},
    {FIELDS("mistral", "mixtral", "ministral", "magistral", "codestral", "devstral", "pixtral"),
     QUIRK_STRICT_TURNS},
};

/* A service may also be reached as `openai` with its usual URL, as through OPENAI_BASE_URL. */
static unsigned quirks_of(const struct model *model)
{
    unsigned quirks = model->preset->quirks;

    for (const struct preset *other = presets; other < presets + countof(presets); other++)
        if (other->provider == model->preset->provider && other->base_url &&
            strncmp(model->endpoint.url, other->base_url, strlen(other->base_url)) == 0)
            quirks |= other->quirks;
    for (size_t i = 0; model->id && i < countof(families); i++)
        for (const char *const *name = families[i].names; *name; name++)
            if (strcasestr(model->id, *name))
                quirks |= families[i].quirks;
    return quirks;
}

static int refuse_others_fields(const struct preset *preset, struct json config, const char *path,
                                struct error *err)
{
    for (const struct preset *other = presets; other < presets + countof(presets); other++)
        json_each_member (key, value, config)
            if (json_present(value) && other->fields && choice_index(key, other->fields) >= 0 &&
                (!preset->fields || choice_index(key, preset->fields) < 0)) {
                scoped_free char *name = json_strdup(key);
                return error_field(err, "invalid_field", path, name, "is for %s, not for %s",
                                   other->name, preset->name);
            }
    return 0;
}

/* Returns whether the URL's path ended so. */
static bool cut_end(char *url, const char *end)
{
    size_t query = strcspn(url, "?#"), len = query;

    if (!url_ends_with(url, end))
        return false;
    while (url[len - 1] == '/')
        len--;
    memmove(url + len - strlen(end), url + query, strlen(url + query) + 1);
    return true;
}

/* Of OpenAI's two APIs, the URL of the one that is not in use is kept for a change. */
static int set_urls(struct model *model, const struct address *address, int api, const char *path,
                    struct error *err)
{
    struct endpoint other = {0};
    bool responses = api == 1;

    if (responses && !address->responses_path)
        return error_field(err, "invalid_field", path, "api",
                           "this provider or base_url has no Responses API");
    model->provider = responses ? &responses_provider : model->preset->provider;
    if (endpoint_set_url(&model->endpoint, address->url,
                         responses ? address->responses_path : address->path, path, "base_url",
                         err) < 0)
        return -1;
    if (api < 0 && address->responses_path &&
        endpoint_set_url(&other, address->url, address->responses_path, path, "base_url", err) ==
            0) {
        model->other_url = xstrdup(other.url);
        model->api_trial = API_UNTRIED;
    }
    endpoint_free(&other);
    return 0;
}

static int find_address(struct model *model, struct json config, const char *path,
                        struct address *address, struct error *err)
{
    const struct preset *preset = model->preset;
    const char *usual = preset->provider->path;
    bool openai = preset->provider == &openai_provider;
    int api = -1;

    address->url = xstrdup_or_null(preset->base_url);
    if (field_secret(config, path, "base_url", &address->url, err) < 0 ||
        field_choice(config, path, "api", FIELDS("chat", "responses"), &api, err) < 0)
        return -1;
    if (api >= 0 && !openai)
        return error_field(err, "invalid_field", path, "api", "is not for %s", preset->name);
    if (address->url && strncmp(usual, "/v1/", 4) == 0 && url_ends_with(address->url, "/v1"))
        usual += 3;
    if (address->url && openai && !cut_end(address->url, usual) &&
        cut_end(address->url, responses_provider.path) && api < 0)
        api = 1;
    address->path = xstrdup(usual);
    address->responses_path = openai ? xstrdup(responses_provider.path) : NULL;
    if (preset->locate && preset->locate(model, config, path, address, err) < 0)
        return -1;
    return set_urls(model, address, api, path, err);
}

static int read_key(struct model *model, struct json config, const char *path, struct error *err)
{
    const struct preset *preset = model->preset;
    scoped_free char *implied = NULL;
    scoped_free char *key = NULL;

    if (!json_present(json_get(config, "api_key")) && !model->aws.scope && preset->key_variable &&
        env_get(preset->key_variable) &&
        (preset->own_server || !json_present(json_get(config, "base_url")))) {
        implied = xprintf("{\"api_key\":{\"env\":\"%s\"}}", preset->key_variable);
        config = (struct json){implied, strlen(implied)};
    }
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
    struct address address = {0};
    int index = 0;

    for (size_t i = 0; i < countof(presets); i++)
        names[i] = presets[i].name;
    if (field_choice(config, path, "provider", names, &index, err) < 0 ||
        refuse_others_fields(&presets[index], config, path, err) < 0)
        return -1;
    const struct preset *preset = model->preset = &presets[index];
    model->context_tokens = preset->context_tokens;
    /* Any server may stand behind a base_url of the default preset. */
    model->needs_id =
        !preset->one_model && !(index == 0 && json_present(json_get(config, "base_url")));
    endpoint_set_header(&model->endpoint, "Content-Type", "application/json");
    int found = find_address(model, config, path, &address, err);
    free(address.url);
    free(address.path);
    free(address.responses_path);
    if (found < 0 || read_key(model, config, path, err) < 0)
        return -1;
    model->quirks = quirks_of(model);
    if (preset->provider == &anthropic_provider && !preset->body_version)
        endpoint_set_header(&model->endpoint, "anthropic-version", "2023-06-01");
    return endpoint_read_headers(&model->endpoint, config, path, err);
}
