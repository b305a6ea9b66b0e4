#include "server/notify/otlp_settings.h"

#include "base/env.h"
#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/log.h"
#include "base/mem.h"

#include <event2/http.h>
#include <string.h>

#define DEFAULT_TIMEOUT_MS 10000
#define LONGEST_TIMEOUT_MS 600000
#define TRACES_PATH "/v1/traces"
#define PARENT_BASED "parentbased_"

static const char *const protocols[] = {"http/protobuf", "http/json", NULL};

/* The one for traces if it is set, else the general one. */
static const char *exporter_variable(const char *suffix)
{
    scoped_free char *own = xprintf("OTEL_EXPORTER_OTLP_TRACES_%s", suffix);
    scoped_free char *general = xprintf("OTEL_EXPORTER_OTLP_%s", suffix);

    return env_get(own) ? env_get(own) : env_get(general);
}

static bool is_word(const char *value, const char *word)
{
    return value && strcasecmp(value, word) == 0;
}

static char *trimmed(char *text)
{
    size_t len = strlen(text += strspn(text, " \t"));

    while (len && (text[len - 1] == ' ' || text[len - 1] == '\t'))
        text[--len] = '\0';
    return text;
}

/* Writes "a=1,b=2", whose values are percent-encoded, as an object. Returns whether it is such. */
static bool put_pairs(struct buf *out, const char *key, const char *list)
{
    scoped_free char *copy = xstrdup(list ? list : "");

    json_open(out, key, '{');
    for (char *rest = copy, *value; (value = strsep(&rest, ","));) {
        const char *name = trimmed(strsep(&value, "="));
        if (!*name)
            continue;
        if (!value)
            return false;
        scoped_free char *decoded = evhttp_uridecode(trimmed(value), 0, NULL);
        json_put_str(out, name, decoded);
    }
    json_close(out, '}');
    return true;
}

/* They are held to the rules of the configuration's headers. */
static int read_header_list(struct endpoint *endpoint, struct error *err)
{
    scoped_buf struct buf config = {0};

    json_open(&config, NULL, '{');
    if (!put_pairs(&config, "headers", exporter_variable("HEADERS")))
        return error_field(err, "invalid_field", "", "OTEL_EXPORTER_OTLP_HEADERS",
                           "expected NAME=VALUE, with commas between");
    json_close(&config, '}');
    return endpoint_read_headers(endpoint, json_of(&config), "OTEL_EXPORTER_OTLP_HEADERS", err);
}

static int endpoint_from_environment(struct endpoint *endpoint, struct error *err)
{
    const char *url = exporter_variable("ENDPOINT");
    bool whole = env_get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") != NULL;

    if (!url || is_word(env_get("OTEL_SDK_DISABLED"), "true") ||
        is_word(env_get("OTEL_TRACES_EXPORTER"), "none"))
        return 0;
    if (is_word(exporter_variable("PROTOCOL"), "grpc")) {
        log_warn(NULL, "no traces are sent: OTEL_EXPORTER_OTLP_PROTOCOL asks for gRPC, not HTTP");
        return 0;
    }
    if (endpoint_set_url(endpoint, url, whole ? "" : TRACES_PATH, "", "OTEL_EXPORTER_OTLP_ENDPOINT",
                         err) < 0)
        return -1;
    return read_header_list(endpoint, err);
}

static int read_config(struct otlp_settings *settings, struct json config, struct error *err)
{
    scoped_free char *url = NULL;

    if (fields_check(config, "otlp", FIELDS("endpoint", "headers", "protocol"), err) < 0 ||
        field_choice(config, "otlp", "protocol", protocols, &settings->protocol, err) < 0 ||
        field_require(config, "otlp", "endpoint", err) < 0 ||
        field_str(config, "otlp", "endpoint", &url, err) < 0 ||
        endpoint_set_url(&settings->endpoint, url, TRACES_PATH, "otlp", "endpoint", err) < 0)
        return -1;
    return endpoint_read_headers(&settings->endpoint, config, "otlp", err);
}

/* The standard asks that a bad value be logged and passed over. */
static void pass_over(const char *variable, const char *expected)
{
    log_warn(NULL, "%s is ignored: expected %s", variable, expected);
}

static double number_in(const char *variable, const char *text, double least, double most,
                        double fallback)
{
    char *end = NULL;
    double number = text ? strtod(text, &end) : fallback;

    if (!text || (!*end && number >= least && number <= most))
        return number;
    scoped_free char *expected = xprintf("a number from %g to %g", least, most);
    pass_over(variable, expected);
    return fallback;
}

static struct sampler read_sampler(void)
{
    const char *name = env_get("OTEL_TRACES_SAMPLER") ?: PARENT_BASED "always_on";
    bool follows = strncasecmp(name, PARENT_BASED, strlen(PARENT_BASED)) == 0;

    name += follows ? strlen(PARENT_BASED) : 0;
    if (is_word(name, "traceidratio"))
        return (struct sampler){follows, number_in("OTEL_TRACES_SAMPLER_ARG",
                                                   env_get("OTEL_TRACES_SAMPLER_ARG"), 0, 1, 1)};
    if (is_word(name, "always_on") || is_word(name, "always_off"))
        return (struct sampler){follows, is_word(name, "always_on")};
    pass_over("OTEL_TRACES_SAMPLER",
              "always_on, always_off or traceidratio, perhaps after " PARENT_BASED);
    return (struct sampler){true, 1};
}

static void read_resource(struct buf *out)
{
    scoped_buf struct buf given = {0};
    scoped_buf struct buf merged = {0};

    if (!put_pairs(&given, NULL, env_get("OTEL_RESOURCE_ATTRIBUTES"))) {
        pass_over("OTEL_RESOURCE_ATTRIBUTES", "NAME=VALUE, with commas between");
        buf_free(&given);
        put_pairs(&given, NULL, NULL);
    }
    json_put_merged(
        &merged, NULL,
        JSON_LITERAL("{\"service.name\":\"reprise\",\"service.version\":\"" REPRISE_VERSION "\"}"),
        json_of(&given));
    json_open(out, NULL, '{');
    if (env_get("OTEL_SERVICE_NAME"))
        json_put_str(out, "service.name", env_get("OTEL_SERVICE_NAME"));
    json_put_members(out, json_of(&merged),
                     env_get("OTEL_SERVICE_NAME") ? FIELDS("service.name") : NULL);
    json_close(out, '}');
}

int otlp_settings_read(struct otlp_settings *settings, struct json config, struct error *err)
{
    const char *protocol = exporter_variable("PROTOCOL");

    settings->protocol = OTLP_UNCHOSEN;
    for (int i = 0; protocols[i]; i++)
        if (is_word(protocol, protocols[i]))
            settings->protocol = i;
    if (json_present(config) ? read_config(settings, config, err) < 0
                             : endpoint_from_environment(&settings->endpoint, err) < 0)
        return -1;
    if (!settings->endpoint.url)
        return 0;
    if (protocol && settings->protocol == OTLP_UNCHOSEN)
        pass_over("OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf or http/json");
    settings->authority = exporter_variable("CERTIFICATE");
    settings->timeout_ms =
        (int64_t)number_in("OTEL_EXPORTER_OTLP_TIMEOUT", exporter_variable("TIMEOUT"), 1,
                           LONGEST_TIMEOUT_MS, DEFAULT_TIMEOUT_MS);
    settings->sampler = read_sampler();
    read_resource(&settings->resource);
    return 0;
}

void otlp_settings_free(struct otlp_settings *settings)
{
    endpoint_free(&settings->endpoint);
    buf_free(&settings->resource);
}
