#include "server/model/cloud/clouds.h"

#include "base/env.h"
#include "base/io/http_client.h"
#include "base/json/fields.h"
#include "base/mem.h"
#include "server/model/cloud/google_token.h"

#include <string.h>

#define LABEL_BYTES "abcdefghijklmnopqrstuvwxyz0123456789-"
#define SEGMENT_BYTES LABEL_BYTES "ABCDEFGHIJKLMNOPQRSTUVWXYZ_.@:"

bool url_ends_with(const char *url, const char *end)
{
    size_t len = strcspn(url, "?#"), end_len = strlen(end);

    while (len && url[len - 1] == '/')
        len--;
    return len >= end_len && strncmp(url + len - end_len, end, end_len) == 0;
}

static void replace(char **text, char *fresh)
{
    free(*text);
    *text = fresh;
}

/* The dated API has the deployment in the path. The v1 API takes it as the model. */
int azure_locate(struct model *model, struct json config, const char *path, struct address *address,
                 struct error *err)
{
    scoped_free char *version = NULL;

    if (field_require(config, path, "base_url", err) < 0 ||
        (!model->id && field_require(config, path, "model", err) < 0) ||
        field_str(config, path, "api_version", &version, err) < 0)
        return -1;
    if (version) {
        scoped_free char *escaped = url_escape(version);
        replace(&address->url, xprintf("%s%capi-version=%s", address->url,
                                       strchr(address->url, '?') ? '&' : '?', escaped));
    }
    if (strstr(address->url, "/openai/deployments/"))
        replace(&address->responses_path, NULL);
    if (!address->responses_path || strstr(address->url, "/openai/v1"))
        return 0;
    const char *root = url_ends_with(address->url, "/openai") ? "" : "/openai";
    bool dated = strstr(address->url, "api-version=");
    scoped_free char *deployment = url_escape(model->id);
    replace(&address->path, xprintf("%s/%s%s%s", root, dated ? "deployments/" : "v1",
                                    dated ? deployment : "", openai_provider.path));
    replace(&address->responses_path,
            xprintf("%s%s%s", root, dated ? "" : "/v1", responses_provider.path));
    return 0;
}

/* A part of an address: the member `key`, else the first variable that is set, else `*out`. */
static int read_name(struct json config, const char *path, const char *key,
                     const char *const *variables, const char *allowed, char **out,
                     struct error *err)
{
    for (const char *const *variable = variables; *variable; variable++)
        if (env_get(*variable)) {
            replace(out, xstrdup(env_get(*variable)));
            break;
        }
    if (field_secret(config, path, key, out, err) < 0)
        return -1;
    if (!*out)
        return error_field(err, "missing_field", path, key, "is required, unless %s is set",
                           variables[0]);
    if (!**out || (*out)[strspn(*out, allowed)])
        return error_field(err, "invalid_field", path, key, "\"%.64s\" is not a %s's name", *out,
                           key);
    return 0;
}

static int read_aws_keys(struct model *model, struct json keys, const char *path,
                         const char *region, struct error *err)
{
    scoped_free char *at = xprintf("%s.aws", path);
    scoped_free char *token = NULL;

    if (fields_check(keys, at, FIELDS("access_key_id", "secret_access_key", "session_token"), err) <
            0 ||
        field_require(keys, at, "access_key_id", err) < 0 ||
        field_require(keys, at, "secret_access_key", err) < 0 ||
        field_secret(keys, at, "access_key_id", &model->aws.key_id, err) < 0 ||
        field_secret(keys, at, "secret_access_key", &model->aws.secret, err) < 0 ||
        field_secret(keys, at, "session_token", &token, err) < 0)
        return -1;
    model->aws.scope = xprintf("aws:amz:%s:%s", region, model->preset->aws_service);
    secrets_add(&model->endpoint.secrets, model->aws.secret);
    if (token && *token) {
        endpoint_set_header(&model->endpoint, "x-amz-security-token", token);
        secrets_add(&model->endpoint.secrets, token);
    }
    return 0;
}

#define AWS_VARIABLES                                     \
    "{\"access_key_id\":{\"env\":\"AWS_ACCESS_KEY_ID\"}," \
    "\"secret_access_key\":{\"env\":\"AWS_SECRET_ACCESS_KEY\"}"

int bedrock_locate(struct model *model, struct json config, const char *path,
                   struct address *address, struct error *err)
{
    const struct preset *preset = model->preset;
    struct json keys = json_get(config, "aws");
    bool has_key = json_present(json_get(config, "api_key")), own_url = address->url;
    scoped_free char *region = NULL;

    if (read_name(config, path, "region", FIELDS("AWS_REGION", "AWS_DEFAULT_REGION"), LABEL_BYTES,
                  &region, err) < 0)
        return -1;
    const char *star = strchr(preset->aws_url, '*');
    if (!own_url)
        address->url =
            xprintf("%.*s%s%s", (int)(star - preset->aws_url), preset->aws_url, region, star + 1);
    if (json_present(keys))
        return has_key ? error_field(err, "invalid_field", path, "aws", "cannot go with api_key")
                       : read_aws_keys(model, keys, path, region, err);
    if (has_key || env_get(preset->key_variable))
        return 0;
    if (env_get("AWS_SESSION_TOKEN"))
        keys = JSON_LITERAL(AWS_VARIABLES ",\"session_token\":{\"env\":\"AWS_SESSION_TOKEN\"}}");
    else if (env_get("AWS_ACCESS_KEY_ID"))
        keys = JSON_LITERAL(AWS_VARIABLES "}");
    if (keys.text)
        return read_aws_keys(model, keys, path, region, err);
    return own_url ? 0
                   : error_field(err, "missing_field", path, "aws",
                                 "is required, unless api_key, %s or AWS_ACCESS_KEY_ID is set",
                                 preset->key_variable);
}

static int read_google_credentials(struct model *model, struct json config, const char *path,
                                   bool required, struct error *err)
{
    const char *variable = env_get("GOOGLE_APPLICATION_CREDENTIALS");
    scoped_free char *file = NULL;

    if (field_str(config, path, "credentials", &file, err) < 0)
        return -1;
    if (json_present(json_get(config, "api_key")))
        return file ? error_field(err, "invalid_field", path, "credentials",
                                  "cannot go with api_key")
                    : 0;
    if (!file && !variable)
        return required ? error_field(err, "missing_field", path, "credentials",
                                      "is required, unless api_key or "
                                      "GOOGLE_APPLICATION_CREDENTIALS is set")
                        : 0;
    model->google = google_token_new(file ? file : variable, &model->endpoint, err);
    return model->google
               ? 0
               : error_field(err, "invalid_field", path, "credentials", "%s", err->message);
}

static char *vertex_url(const char *region)
{
    if (strcmp(region, "global") == 0)
        return xstrdup("https://aiplatform.googleapis.com/v1");
    return strchr(region, '-') ? xprintf("https://%s-aiplatform.googleapis.com/v1", region)
                               : xprintf("https://aiplatform.%s.rep.googleapis.com/v1", region);
}

int vertex_locate(struct model *model, struct json config, const char *path,
                  struct address *address, struct error *err)
{
    struct json stream = json_get(json_get(config, "extra_body"), "stream");
    scoped_free char *region = xstrdup("global");

    if (!model->id)
        return field_require(config, path, "model", err);
    if (model->id[strspn(model->id, SEGMENT_BYTES)])
        return error_field(err, "invalid_field", path, "model", "is not a model's name at Vertex");
    if (read_google_credentials(model, config, path, !address->url, err) < 0)
        return -1;
    scoped_free char *project = model->google ? google_token_project(model->google) : NULL;
    if (read_name(config, path, "region", FIELDS("CLOUD_ML_REGION"), LABEL_BYTES, &region, err) <
            0 ||
        read_name(config, path, "project",
                  FIELDS("ANTHROPIC_VERTEX_PROJECT_ID", "GOOGLE_CLOUD_PROJECT"), SEGMENT_BYTES,
                  &project, err) < 0)
        return -1;
    if (!address->url)
        address->url = vertex_url(region);
    replace(
        &address->path,
        xprintf("%s/projects/%s/locations/%s/publishers/anthropic/models/%s:%s",
                url_ends_with(address->url, "/v1") ? "" : "/v1", project, region, model->id,
                json_present(stream) && !json_true(stream) ? "rawPredict" : "streamRawPredict"));
    return 0;
}
