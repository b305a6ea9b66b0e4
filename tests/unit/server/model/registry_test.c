/* Where each way of naming a model would send its requests. Nothing is sent. */
#include "server/model/registry.h"

#include "base/json/fields.h"
#include "base/mem.h"
#include "tests/unit/check.h"

#define LOCAL "http://127.0.0.1:1/v1"
#define HF "https://router.huggingface.co/v1"
#define PATH "/chat/completions"
#define TWO                                                           \
    "{\"default\": {\"base_url\": \"" LOCAL "\", \"model\": \"a\"}, " \
    "\"big\": {\"model\": \"b\", \"api_key\": \"k\"}}"

/* `environment` is names and values in turn. `want` is the start of "URL MODEL AUTHORIZATION", or
 * of the error. */
static void expect(const char *config, const char *flag, const char *const *environment,
                   const char *want)
{
    struct json parsed;
    struct error err;

    clearenv();
    for (; environment && *environment; environment += 2)
        setenv(environment[0], environment[1], 1);
    CHECK(json_parse(config, strlen(config), &parsed, &err) == 0);
    struct models *models = models_new(NULL, NULL, parsed, flag, &err);
    const struct model *model = models ? models_find(models, "default", &err) : NULL;
    scoped_free char *got =
        model ? xprintf("%s %s %s", model->endpoint.url, model->id ? model->id : "-",
                        model->endpoint.headers[1] ? model->endpoint.headers[1] : "-")
              : xstrdup(err.message);
    got[strnlen(got, strlen(want))] = '\0';
    CHECK_STR(got, want);
    models_free(models);
}

static void test_environment(void)
{
    expect("{}", "m", FIELDS("OPENAI_API_KEY", "k", "HF_TOKEN", "hf"),
           "https://api.openai.com/v1" PATH " m Authorization: Bearer k");
    expect("{}", "m", FIELDS("HF_TOKEN", "hf\n", "OPENAI_API_KEY", ""),
           HF PATH " m Authorization: Bearer hf");
    expect("{}", "m", FIELDS("HF_TOKEN", "hf", "OPENAI_BASE_URL", HF),
           HF PATH " m Authorization: Bearer hf");
    expect("{}", "m", FIELDS("HF_TOKEN", "hf", "OPENAI_BASE_URL", LOCAL), LOCAL PATH " m -");
    expect("{}", "m",
           FIELDS("HF_TOKEN", "hf", "OPENAI_BASE_URL", "https://router.huggingface.co.test"),
           "https://router.huggingface.co.test" PATH " m -");
    expect("{}", NULL, FIELDS("OPENAI_BASE_URL", LOCAL PATH "/"), LOCAL PATH " - -");
    expect("{}", NULL, FIELDS("OPENAI_BASE_URL", LOCAL, "OPENAI_MODEL", "o"), LOCAL PATH " o -");
    expect("{}", NULL, FIELDS("OPENAI_BASE_URL", LOCAL, "OPENAI_MODEL", "o", "REPRISE_MODEL", "r"),
           LOCAL PATH " r -");
    expect("{}", NULL, FIELDS("HF_TOKEN", "hf"),
           "no model is configured as \"default\"; pass --model");
    expect("{}", "m", NULL, "--model m: nothing says where");
    expect("{}", "m", FIELDS("OPENAI_BASE_URL", "localhost:1"), "OPENAI_BASE_URL: expected a URL");
    expect("{}", "m", FIELDS("OPENAI_API_KEY", "a\nb"), "OPENAI_API_KEY: the secret holds");
}

static void test_configuration(void)
{
    expect(TWO, NULL, FIELDS("OPENAI_API_KEY", "other", "OPENAI_MODEL", "o"), LOCAL PATH " a -");
    expect(TWO, "c", NULL, LOCAL PATH " c -");
    expect(TWO, "big", NULL, "https://api.openai.com/v1" PATH " b Authorization: Bearer k");
    expect("[]", NULL, NULL, "models: expected an object");
    expect("{\"a\": {}}", NULL, NULL, "models.a.model: is required");
    expect("{\"a\": {\"key\": 1}}", NULL, NULL, "models.a.key: unknown field");
    expect("{\"a\": {\"provider\": \"x\"}}", NULL, NULL, "models.a.provider: expected one of");
    expect("{\"a\": {\"base_url\": \"file:///x\"}}", NULL, NULL,
           "models.a.base_url: expected a URL");
    expect("{\"a\": {\"extra_body\": {\"messages\": []}}}", NULL, NULL, "models.a.extra_body: may");
    expect("{\"a\": {\"api_key\": {\"env\": \"K\"}}}", NULL, NULL,
           "models.a.api_key: the environment variable K is not set");
    expect("{\"default\": {}, \"default\": {}}", NULL, NULL, "models.default: appears twice");
}

static void test_presets_and_fallbacks(void)
{
    expect("{}", "claude-x", FIELDS("ANTHROPIC_API_KEY", "a", "OPENAI_API_KEY", "k"),
           "https://api.anthropic.com/v1/messages claude-x x-api-key: a");
    expect("{}", "m", FIELDS("ANTHROPIC_API_KEY", "a", "OPENAI_API_KEY", "k"),
           "https://api.openai");
    expect("{\"default\": {\"provider\": \"huggingface\"}}", "m", FIELDS("HF_TOKEN", "hf"),
           HF PATH " m Authorization: Bearer hf");
    expect("{\"default\": {\"provider\": \"anthropic\", \"base_url\": \"" LOCAL "\"}}", "m",
           FIELDS("ANTHROPIC_API_KEY", "a"), LOCAL "/messages m anthropic-version");
    expect("{\"default\": {\"provider\": \"vllm\"}}", NULL, NULL,
           "http://127.0.0.1:8000/v1" PATH " - -");
    expect("{\"default\": {\"provider\": \"azure\"}}", "m", NULL,
           "models.default.base_url: is required");
    expect("{\"default\": {\"fallback\": \"b\"}}", "m", NULL, "models.default.fallback: no model");
    expect("{\"default\": {\"fallback\": \"b\"}, \"b\": {\"model\": \"b\", \"fallback\": "
           "\"default\"}}",
           "m", NULL, "models.default.fallback: leads back");
}

#define DEFAULT(members) "{\"default\": {" members "}}"
#define AZURE "\"provider\": \"azure\", \"api\": \"responses\", \"base_url\": \"http://127.0.0.1:1"
#define VERTEX "\"provider\": \"vertex\", \"api_key\": \"t\""
#define BEDROCK "\"provider\": \"bedrock\""

static void test_apis_and_clouds(void)
{
    expect(DEFAULT("\"api\": \"responses\""), "m", NULL, "https://api.openai.com/v1/responses m");
    expect("{}", "m", FIELDS("OPENAI_BASE_URL", LOCAL "/responses/?a=b"), LOCAL "/responses?a=b m");
    expect(DEFAULT(AZURE "\""), "m", NULL, "http://127.0.0.1:1/openai/v1/responses m");
    expect(DEFAULT(AZURE "\", \"api_version\": \"7\""), "m", NULL,
           "http://127.0.0.1:1/openai/responses?api-version=7 m");
    expect(DEFAULT(AZURE "/openai/deployments/m\""), "m", NULL, "models.default.api: this");
    expect(DEFAULT("\"region\": \"x\""), "m", NULL, "models.default.region: is for bedrock");
    expect(
        DEFAULT(BEDROCK), "m", FIELDS("AWS_REGION", "eu-west-1", "AWS_BEARER_TOKEN_BEDROCK", "b"),
        "https://bedrock-mantle.eu-west-1.api.aws/anthropic/v1/messages m Authorization: Bearer b");
    expect(DEFAULT(BEDROCK), "m", NULL, "models.default.region: is required, unless AWS_REGION");
    expect(DEFAULT(BEDROCK), "m", FIELDS("AWS_REGION", "x"), "models.default.aws: is required");
    expect(DEFAULT(BEDROCK), "m", FIELDS("AWS_REGION", "x.test/"), "models.default.region: \"x.");
    expect(DEFAULT(VERTEX), "m@1", FIELDS("GOOGLE_CLOUD_PROJECT", "p"),
           "https://aiplatform.googleapis.com/v1/projects/p/locations/global/publishers/anthropic/"
           "models/m@1:streamRawPredict m@1 Authorization: Bearer t");
    expect(DEFAULT(VERTEX), "m", FIELDS("GOOGLE_CLOUD_PROJECT", "p", "CLOUD_ML_REGION", "us-east5"),
           "https://us-east5-aiplatform.googleapis.com/v1/projects/p/locations/us-east5/");
    expect(DEFAULT(VERTEX), "m", FIELDS("GOOGLE_CLOUD_PROJECT", "p", "CLOUD_ML_REGION", "eu"),
           "https://aiplatform.eu.rep.googleapis.com/v1/");
    expect(DEFAULT(VERTEX), "m", NULL, "models.default.project: is required");
    expect(DEFAULT("\"provider\": \"vertex\""), "m", NULL,
           "models.default.credentials: is required");
    expect(DEFAULT("\"provider\": \"vertex\", \"credentials\": \"/dev/null\""), "m", NULL,
           "models.default.credentials: /dev/null is not JSON of the type service_account");
}

int main(void)
{
    test_environment();
    test_configuration();
    test_presets_and_fallbacks();
    test_apis_and_clouds();
    return 0;
}
