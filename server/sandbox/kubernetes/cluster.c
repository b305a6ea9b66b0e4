#include "server/sandbox/kubernetes/cluster.h"

#include "base/crypto.h"
#include "base/io/http_client.h"
#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/log.h"
#include "base/mem.h"
#include "server/sandbox/backend.h"

#include <curl/curl.h>
#include <string.h>
#include <sys/utsname.h>
#include <unistd.h>

#define ACCOUNT "/var/run/secrets/kubernetes.io/serviceaccount/"
#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyz0123456789-"
#define ARCHITECTURE_LABEL "kubernetes.io/arch"
#define SYSTEM_LABEL "kubernetes.io/os"
#define DAY_SECONDS 86400

#ifdef __aarch64__
#define ARCHITECTURE "arm64"
#else
#define ARCHITECTURE "amd64"
#endif

static int split_server(struct kube_cluster *cluster, struct error *err)
{
    char *server = cluster->server;
    CURLU *url = curl_url();

    for (size_t len = strlen(server); len && server[len - 1] == '/'; len--)
        server[len - 1] = '\0';
    if (strncasecmp(server, "https://", strlen("https://")) == 0 && !strpbrk(server, "?#@") &&
        curl_url_set(url, CURLUPART_URL, server, 0) == CURLUE_OK) {
        scoped_free char *port = url_part(url, CURLUPART_PORT, CURLU_DEFAULT_PORT);
        cluster->port = (int)strtol(port, NULL, 10);
        cluster->host = url_part(url, CURLUPART_HOST, 0);
        cluster->prefix = xstrdup(strchrnul(server + strlen("https://"), '/'));
    }
    curl_url_cleanup(url);
    return cluster->host && *cluster->host
               ? 0
               : error_field(err, "invalid_field", "sandbox", "server",
                             "must be an https URL with no user and no query");
}

/* A pod's own token is sent only to its own cluster, never to a server that was named. */
static int read_access(struct kube_cluster *cluster, struct json config, struct error *err)
{
    const char *host = getenv("KUBERNETES_SERVICE_HOST"), *port = getenv("KUBERNETES_SERVICE_PORT");
    struct json token = json_get(config, "token");

    if (field_str(config, "sandbox", "server", &cluster->server, err) < 0 ||
        field_str(config, "sandbox", "authority", &cluster->authority, err) < 0)
        return -1;
    if (cluster->server && field_require(config, "sandbox", "token", err) < 0)
        return -1;
    if (!cluster->server) {
        if (!host || !port)
            return error_field(err, "invalid_field", "sandbox", "server",
                               "is required outside a pod, with a token");
        cluster->server =
            xprintf(strchr(host, ':') ? "https://[%s]:%s" : "https://%s:%s", host, port);
        if (!cluster->authority)
            cluster->authority = xstrdup(ACCOUNT "ca.crt");
        if (!json_present(token))
            token = JSON_LITERAL("{\"file\":\"" ACCOUNT "token\"}");
    }
    if (cluster->authority && access(cluster->authority, R_OK) < 0)
        return error_field(err, "invalid_field", "sandbox", "authority", "cannot read %s: %m",
                           cluster->authority);
    json_open(&cluster->credentials, NULL, '{');
    json_put(&cluster->credentials, "token", token);
    json_close(&cluster->credentials, '}');
    if (split_server(cluster, err) < 0)
        return -1;
    return field_secret(json_of(&cluster->credentials), "sandbox", "token", &cluster->token, err);
}

static int check_items(struct json items, const char *key, enum json_type type, struct error *err)
{
    bool named = json_type(items) == JSON_OBJECT;

    for (struct json name = {0}, item = {0}; json_next(items, named ? &name : NULL, &item);)
        if (json_type(item) != type)
            return error_field(err, "invalid_field", "sandbox", key, "each item must be %s",
                               json_type_name(type));
    return 0;
}

static int read_items(struct json config, const char *key, enum json_type type, enum json_type item,
                      struct json *out, struct error *err)
{
    return field_get(config, "sandbox", key, type, out, err) < 0
               ? -1
               : check_items(*out, key, item, err);
}

static int read_placement(struct kube_cluster *cluster, struct json config, struct error *err)
{
    struct json class = {0}, selector = {0}, tolerations = {0}, secrets = {0};

    if (field_get(config, "sandbox", "runtime_class", JSON_STRING, &class, err) < 0 ||
        read_items(config, "node_selector", JSON_OBJECT, JSON_STRING, &selector, err) < 0 ||
        read_items(config, "tolerations", JSON_ARRAY, JSON_OBJECT, &tolerations, err) < 0 ||
        read_items(config, "image_pull_secrets", JSON_ARRAY, JSON_STRING, &secrets, err) < 0)
        return -1;
    struct json architecture = json_get(selector, ARCHITECTURE_LABEL);
    if (architecture.text && !json_is(architecture, ARCHITECTURE))
        return error_field(err, "invalid_field", "sandbox", "node_selector",
                           "workers need the server's architecture, " ARCHITECTURE);

    cJSON *labels = cJSON_CreateObject(), *names = cJSON_CreateArray();
    json_each_member (key, value, selector) {
        scoped_free char *label = json_strdup(key);
        if (strcmp(label, ARCHITECTURE_LABEL) != 0 && strcmp(label, SYSTEM_LABEL) != 0)
            cJSON_AddItemToObject(labels, label, tree_raw(value));
    }
    /* The server compiles the workers' seccomp filter, and builds their runtimes. */
    cJSON_AddStringToObject(labels, ARCHITECTURE_LABEL, ARCHITECTURE);
    cJSON_AddStringToObject(labels, SYSTEM_LABEL, "linux");
    json_each (name, secrets)
        cJSON_AddItemToArray(names, TREE_OBJECT({"name", tree_raw(name)}));
    cluster->placement =
        TREE_OBJECT({"runtimeClassName", tree_raw(class)}, {"tolerations", tree_raw(tolerations)},
                    {"nodeSelector", labels}, {"imagePullSecrets", names});
    return 0;
}

static int read_pods(struct kube_cluster *cluster, struct json config, struct error *err)
{
    const char *path = "sandbox";

    if (field_require(config, path, "image", err) < 0 ||
        field_str(config, path, "image", &cluster->image, err) < 0 ||
        field_str(config, path, "runtime_image", &cluster->runtime_image, err) < 0 ||
        field_str(config, path, "namespace", &cluster->namespace, err) < 0 ||
        field_str(config, path, "seccomp_profile", &cluster->seccomp_profile, err) < 0 ||
        field_double(config, path, "cpu_request", 0.001, 1024, &cluster->cpu_request, err) < 0 ||
        field_double(config, path, "cpu_limit", 0.01, 1024, &cluster->cpu_limit, err) < 0 ||
        field_int(config, path, "start_seconds", 1, 3600, &cluster->start_seconds, err) < 0 ||
        field_int(config, path, "deadline_seconds", 10, 400 * DAY_SECONDS,
                  &cluster->deadline_seconds, err) < 0)
        return -1;
    if (!*cluster->namespace || cluster->namespace[strspn(cluster->namespace, NAME_CHARACTERS)])
        return error_field(err, "invalid_field", path, "namespace",
                           "must be lower-case letters, digits and hyphens");
    if (cluster->cpu_request > cluster->cpu_limit)
        return error_field(err, "invalid_field", path, "cpu_request", "is above cpu_limit");
    return read_placement(cluster, config, err);
}

int kube_cluster_read(struct kube_cluster *cluster, struct json config, const char *instance,
                      struct error *err)
{
    const char *const *known =
        FIELDS(POOL_FIELDS, "server", "authority", "token", "namespace", "image", "runtime_image",
               "image_pull_secrets", "runtime_class", "node_selector", "tolerations",
               "seccomp_profile", "cpu_request", "cpu_limit", "start_seconds", "deadline_seconds");
    struct utsname machine = {0};
    char digest[DIGEST_SIZE];

    *cluster = (struct kube_cluster){
        .namespace = xstrdup("reprise-workers"),
        .runtime_image = xstrdup("reprise-runtime"),
        .seccomp_profile = xstrdup("reprise/worker.json"),
        .cpu_request = 0.1,
        .cpu_limit = 1,
        .start_seconds = 120,
        .deadline_seconds = DAY_SECONDS,
    };
    /* With the host's name, as a volume's snapshot is the same data directory in every other way.
     */
    uname(&machine);
    sha256_hex2(instance, strlen(instance), machine.nodename, strlen(machine.nodename), digest);
    memcpy(cluster->instance, digest, sizeof(cluster->instance) - 1);
    if (fields_check(config, "sandbox", known, err) < 0 || read_pods(cluster, config, err) < 0)
        return -1;
    return read_access(cluster, config, err);
}

void kube_cluster_free(struct kube_cluster *cluster)
{
    char *texts[] = {cluster->server,    cluster->host,          cluster->prefix,
                     cluster->authority, cluster->token,         cluster->namespace,
                     cluster->image,     cluster->runtime_image, cluster->seccomp_profile};

    for (size_t i = 0; i < countof(texts); i++)
        free(texts[i]);
    buf_free(&cluster->credentials);
    cJSON_Delete(cluster->placement);
}

char *kube_cluster_authorization(struct kube_cluster *cluster)
{
    struct error err;

    if (field_secret(json_of(&cluster->credentials), "sandbox", "token", &cluster->token, &err) < 0)
        log_warn(NULL, "the last token for Kubernetes stays in use: %s", err.message);
    return xprintf("Authorization: Bearer %s", cluster->token);
}
