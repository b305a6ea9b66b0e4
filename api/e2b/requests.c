#include "api/e2b/requests.h"

#include "base/base64.h"
#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"

#include <stdio.h>
#include <string.h>

#define DEFAULT_TIMEOUT_SECONDS 300
#define MAX_TIMEOUT_SECONDS ((int64_t)7 * 24 * 3600)
#define MAX_ENVS_KIB 128
#define MAX_FILTER_PAIRS 64
/* For the headers of a form's parts. */
#define FORM_ALLOWANCE (256 * KIB)

static int not_served(struct error *err, const char *what)
{
    return error_set(err, ERR_INVALID, "not_served", "Reprise does not serve %.200s", what);
}

/* Whether a value asks for anything. The SDKs send empty and false ones unasked. */
static bool is_set(struct json value)
{
    switch (json_type(value)) {
    case JSON_OBJECT:
    case JSON_ARRAY:
        return json_count(value) > 0;
    case JSON_BOOL:
        return json_true(value);
    default:
        return json_present(value);
    }
}

static int require_object(struct json body, struct error *err)
{
    return json_type(body) == JSON_OBJECT
               ? 0
               : error_set(err, ERR_INVALID, "invalid_field", "the body must be a JSON object");
}

static int check_envs(struct json object, const char *key, struct error *err)
{
    struct json envs = {0};

    if (field_get(object, "", key, JSON_OBJECT, &envs, err) < 0)
        return -1;
    if (envs.len > MAX_ENVS_KIB * KIB)
        return error_field(err, "invalid_field", "", key, "is larger than %d KiB", MAX_ENVS_KIB);
    json_each_member (name, value, envs) {
        scoped_buf struct buf text = {0};
        json_decode(name, &text);
        bool has_name = text.len && !strchr(text.data, '=');
        json_decode(value, &text);
        if (!has_name || json_type(value) != JSON_STRING || strlen(text.data) != text.len)
            return error_field(err, "invalid_field", "", key,
                               "expected strings without NUL, under names without \"=\"");
    }
    return 0;
}

int e2b_read_timeout(struct json body, int64_t *ms, struct error *err)
{
    int64_t seconds = DEFAULT_TIMEOUT_SECONDS;
    int status = field_int(body, "", "timeout", 0, MAX_TIMEOUT_SECONDS, &seconds, err);

    *ms = seconds * 1000;
    return status;
}

int e2b_read_creation(struct json body, int64_t now, struct e2b_sandbox *sandbox, struct error *err)
{
    const char *const *served =
        FIELDS("templateID", "timeout", "metadata", "envVars", "memoryMB", "autoPause",
               "autoPauseMemory", "allow_internet_access", "secure");
    scoped_free char *template = NULL;
    int64_t ms = 0;
    char name[80];

    if (require_object(body, err) < 0)
        return -1;
    json_each_member (key, value, body) {
        bool asks = is_set(json_is(key, "autoResume") ? json_get(value, "enabled") : value);
        if (asks && choice_index(key, served) < 0)
            return error_set(err, ERR_INVALID, "not_served",
                             "Reprise does not serve a sandbox's option %s",
                             json_copy(key, name, sizeof(name)));
    }
    if (field_require(body, "", "templateID", err) < 0 ||
        field_str(body, "", "templateID", &template, err) < 0 ||
        field_bool(body, "", "autoPause", &sandbox->auto_pause, err) < 0 ||
        field_bool(body, "", "allow_internet_access", &(bool){0}, err) < 0 ||
        e2b_read_timeout(body, &ms, err) < 0 || check_envs(body, "envVars", err) < 0)
        return -1;
    if (strlen(template) >= E2B_TEMPLATE_SIZE)
        return error_field(err, "invalid_field", "", "templateID", "is longer than any template");
    snprintf(sandbox->template, E2B_TEMPLATE_SIZE, "%s", template);
    sandbox->ends_at = now + ms;
    return 0;
}

void e2b_put_run(struct buf *run, struct json body, const char *agent, const char *runtime,
                 const struct policy *ceiling, struct masking *masking)
{
    struct json internet = json_get(body, "allow_internet_access");

    json_open(run, NULL, '{');
    json_put_bool(run, "interactive", true);
    json_put_optional(run, "metadata", json_get(body, "metadata"));
    json_open(run, "variables", '{');
    json_open(run, "_e2b", '{');
    masks_put(run, "envs", json_get(body, "envVars"), masking);
    json_close(run, '}');
    json_close(run, '}');
    json_open(run, "agent", '{');
    json_put_str(run, agent ? "extends" : "runtime", agent ?: runtime);
    json_open(run, "policy", '{');
    /* The SDK has timeouts of its own, and expects all output. */
    if (!agent) {
        json_put_double(run, "step_wall_seconds", ceiling->step_wall_seconds);
        json_put_double(run, "step_cpu_seconds", ceiling->step_cpu_seconds);
        json_put_double(run, "run_wall_seconds", ceiling->run_wall_seconds);
        json_put_int(run, "output_kb", ceiling->output_kb);
    }
    if (json_present(json_get(body, "memoryMB")))
        json_put(run, "memory_mb", json_get(body, "memoryMB"));
    if (json_present(internet) && !json_true(internet))
        json_put(run, "allow_hosts", JSON_LITERAL("[]"));
    json_close(run, '}');
    json_close(run, '}');
    json_close(run, '}');
}

/* The SDKs encode each name and value twice, besides what the URL needs. */
static char *decode_twice(const char *text, struct error *err)
{
    struct query rounds = {0};
    char *decoded = NULL;

    if (query_add(&rounds, "metadata", text, strlen(text), err) == 0) {
        const char *once = rounds.items[0].value;
        /* Older ones encode once, and may leave a bare percent sign. */
        query_add(&rounds, "metadata", once, strlen(once), IGNORE_ERROR);
        decoded = xstrdup(rounds.items[rounds.count - 1].value);
    }
    query_free(&rounds);
    return decoded;
}

int e2b_read_metadata_filter(const char *text, struct query *pairs, struct error *err)
{
    scoped_free char *copy = xstrdup(text ?: "");
    char *rest = NULL;

    for (char *pair = strtok_r(copy, "&", &rest); pair; pair = strtok_r(NULL, "&", &rest)) {
        const char *encoded = strsep(&pair, "=");
        if (!pair || pairs->count == MAX_FILTER_PAIRS)
            return error_field(err, "invalid_parameter", NULL, "metadata",
                               "expected up to %d of NAME=VALUE", MAX_FILTER_PAIRS);
        char *name = decode_twice(encoded, err), *value = name ? decode_twice(pair, err) : NULL;
        if (!value) {
            free(name);
            return -1;
        }
        *array_push(pairs->items, pairs->count) = (struct query_item){name, value};
    }
    return 0;
}

int e2b_code_of_cell(struct buf *code, struct json body, struct masking *masking, struct error *err)
{
    struct json language = json_get(body, "language"), envs = json_get(body, "env_vars");
    struct json source = {0};
    char name[40];

    if (require_object(body, err) < 0 || field_require(body, "", "code", err) < 0 ||
        field_get(body, "", "code", JSON_STRING, &source, err) < 0 ||
        check_envs(body, "env_vars", err) < 0)
        return -1;
    if (json_present(json_get(body, "context_id")))
        return not_served(err, "code contexts");
    if (json_is(language, "bash"))
        buf_puts(code, "%%bash\n");
    else if (json_present(language) && !json_is(language, "python"))
        return error_set(err, ERR_INVALID, "not_served",
                         "Reprise does not serve the language %s, only python and bash",
                         json_copy(language, name, sizeof(name)));
    json_decode(source, code);
    /* Last, so that the cell's lines keep their numbers. */
    if (is_set(envs)) {
        scoped_buf struct buf masked = {0};
        masks_put(&masked, NULL, envs, masking);
        buf_printf(code, "\n# _e2b.envs: %s", masked.data);
    }
    return 0;
}

/* Leaves the call open. A string as we write it in JSON means the same in Python. */
static void open_call(struct buf *code, const char *name, struct json request)
{
    scoped_buf struct buf text = {0}, literal = {0};

    json_minify(&text, request);
    json_put_buf(&literal, NULL, &text);
    buf_printf(code, "_e2b.call(\"%s\", ", name);
    buf_add(code, literal.data, literal.len);
}

int e2b_code_of_call(struct buf *code, const char *name, struct json request, struct error *err)
{
    if (require_object(request, err) < 0)
        return -1;
    open_call(code, name, request);
    buf_putc(code, ')');
    return 0;
}

int e2b_code_of_upload(struct buf *code, struct json request, const char *body, size_t len,
                       struct error *err)
{
    if (len > E2B_MAX_UPLOAD_MIB * MIB + FORM_ALLOWANCE)
        return error_set(err, ERR_TOO_LARGE, "too_large", "one call may write at most %d MiB",
                         E2B_MAX_UPLOAD_MIB);
    open_call(code, "write", request);
    buf_puts(code, ", \"");
    base64_encode(code, body, len);
    buf_puts(code, "\")");
    return 0;
}

/* Connect's envelope: a byte of flags, four of length, and the message. */
static int read_envelope(const char *body, size_t len, struct json *message, struct error *err)
{
    size_t size = 0;

    for (size_t i = 1; i < 5 && i < len; i++)
        size = size << 8 | (unsigned char)body[i];
    if (len < 5 || body[0] || size != len - 5)
        return error_set(err, ERR_INVALID, "invalid_request",
                         "expected one uncompressed message of application/connect+json");
    return json_parse(body + 5, size, message, err);
}

int e2b_code_of_process(struct buf *code, const char *body, size_t len, const char *timeout_ms,
                        struct masking *masking, struct error *err)
{
    scoped_buf struct buf request = {0};
    struct json message = {0}, process = {0};

    if (read_envelope(body, len, &message, err) < 0 || require_object(message, err) < 0 ||
        field_require(message, "", "process", err) < 0 ||
        field_get(message, "", "process", JSON_OBJECT, &process, err) < 0 ||
        check_envs(process, "envs", err) < 0)
        return -1;
    if (json_present(json_get(message, "pty")))
        return not_served(err, "terminals (pty)");
    if (json_true(json_get(message, "stdin")))
        return not_served(err, "a command's stdin");
    if (timeout_ms && (strlen(timeout_ms) > 10 || timeout_ms[strspn(timeout_ms, "0123456789")]))
        return error_field(err, "invalid_header", NULL, "Connect-Timeout-Ms",
                           "expected up to 10 digits");
    json_open(&request, NULL, '{');
    json_put_members(&request, process, FIELDS("envs"));
    masks_put(&request, "envs", json_get(process, "envs"), masking);
    json_put_int(&request, "timeout_ms", timeout_ms ? strtoll(timeout_ms, NULL, 10) : 0);
    json_close(&request, '}');
    return e2b_code_of_call(code, "run", json_of(&request), err);
}
