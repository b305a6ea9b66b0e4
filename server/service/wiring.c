#include "server/service/internal.h"

#include "api/cluster/handover.h"
#include "api/e2b/e2b.h"
#include "api/run_cache.h"
#include "server/archive/retention.h"
#include "server/http/admission.h"
#include "server/http/cluster/access.h"
#include "server/http/cluster/gateway.h"
#include "server/http/listener.h"
#include "server/http/sessions.h"
#include "server/jobs/retries.h"
#include "server/jobs/schedules/schedules.h"
#include "server/journal/seal.h"
#include "server/notify/metrics.h"
#include "server/notify/webhooks.h"
#include "server/sandbox/sandbox.h"
#include "storage/store.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define COMPUTE_THREADS 4
/* Longer than common proxies keep an idle connection, so that they are the ones to close it. */
#define IDLE_MS 120000
#define STALL_MS 30000
#define MAX_CONNECTIONS 16384

static void add_browser(struct service *service)
{
    const struct services *parts = &service->parts;

    service->auth.sessions = sessions_new(store_instance(parts->store));
    service->web = (struct web){.store = parts->store,
                                .blobs = parts->blobs,
                                .runner = service->api.runner,
                                .retries = service->api.retries,
                                .schedules = service->api.schedules,
                                .auth = &service->auth};
    snprintf(service->web.public_key, sizeof(service->web.public_key), "%s",
             seal_public_key(service->key));
    service->tables[1] = (struct route_table){web_routes, &service->web, web_fail};
}

/* A signature that is never shown is a secret that lasts, and is not in the database. */
static void derive_secret(const struct service *service, const char *purpose, char out[DIGEST_SIZE])
{
    struct seal secret;

    seal_sign(service->key, purpose, "", &secret);
    sha256_hex(secret.signature, strlen(secret.signature), out);
}

static void add_forwarding(struct service *service)
{
    struct auth *auth = &service->auth;
    char secret[DIGEST_SIZE];

    derive_secret(service, "sessions", secret);
    auth->access = access_new(service->parts.base, auth, secret);
    derive_secret(service, "forwarded requests", secret);
    auth->gateway =
        gateway_new(service->parts.base, service->api.cluster, service->tables, auth, secret);
    service->api.handover = handover_new(&service->api);
}

static void add_e2b(struct service *service)
{
    derive_secret(service, "access tokens", service->auth.token_secret);
    service->api.e2b_timeouts = e2b_timeouts_new(service->parts.store, service->api.runner);
    service->tables[2] = e2b_route_table(&service->api);
}

static int open_projects(struct service *service, struct error *err)
{
    const struct services *parts = &service->parts;
    const struct catalog fixed = {
        .sandbox = sandbox_pool_info(parts->sandboxes),
        .runtimes = parts->runtimes,
        .recipes = json_of(&service->config.recipes),
        .corpora = json_of(&service->corpora),
        .webhooks = webhooks_list(service->notifiers.webhooks),
    };

    service->projects = generations_open_projects(service->generations, &fixed, err);
    return service->projects ? 0 : -1;
}

static int start_runner(struct service *service, struct error *err)
{
    const struct services *parts = &service->parts;
    const struct config *config = &service->config;
    struct api *api = &service->api;

    service->notifiers.store = parts->store;
    service->observer = notify_observer(&service->notifiers);
    service->environment = environment_new(parts);
    api->runner =
        runner_new(&(struct runner_parts){service->environment,
                                          &service->observer,
                                          service->projects,
                                          service->key,
                                          service->live,
                                          config->max_active_runs,
                                          {config->keep_seconds * 1000, config->keep_mb},
                                          {service->credential_key,
                                           config->credential_retention_seconds * 1000},
                                          store_is_shared(parts->store) ? api->cluster : NULL},
                   err);
    if (!api->runner)
        return -1;
    api->retries = retries_new(parts->base, parts->store, api->runner);
    api->schedules = schedules_new(
        &(struct schedules_parts){parts->store, api->runner, service->projects,
                                  service->credential_key, service->options.temporary});
    api->retention = retention_new(&(struct retention_parts){
        parts->base, parts->store, parts->blobs, api->runner, json_of(&service->corpora),
        config->retention_days, .paused = !config->max_active_runs,
        .sweeps_all = service->options.sweeps_all});
    return 0;
}

int service_wire(struct service *service, struct error *err)
{
    struct event_base *base = service->parts.base;
    struct offload *pool = service->parts.pool = offload_new(base, COMPUTE_THREADS, err);

    service->api = (struct api){.base = base,
                                .store = service->parts.store,
                                .cluster = service->api.cluster,
                                .blobs = service->parts.blobs,
                                .live = service->live,
                                .run_cache = run_cache_new(),
                                .sandboxes = service->parts.sandboxes,
                                .auth = &service->auth};
    random_hex(service->api.start);
    if (!pool || open_projects(service, err) < 0 || start_runner(service, err) < 0)
        return -1;
    service->auth.store = service->parts.store;
    service->auth.projects = service->projects;
    service->auth.admission = admission_new(&service->auth);
    if (auth_load_keys(&service->auth, err) < 0)
        return -1;
    metrics_start();
    webhooks_start(service->notifiers.webhooks, service->parts.store, service->api.cluster);
    service->tables[0] = (struct route_table){api_routes, &service->api};
    add_browser(service);
    add_e2b(service);
    if (store_is_shared(service->parts.store))
        add_forwarding(service);
    return 0;
}

/* Clients get half of the descriptors, so that they cannot starve runs. */
static int connection_limit(void)
{
    long half = sysconf(_SC_OPEN_MAX) / 2;

    return half > 0 && half < MAX_CONNECTIONS ? (int)half : MAX_CONNECTIONS;
}

int service_listen(struct service *service, struct error *err)
{
    const struct listener_options options = {.tables = service->tables,
                                             .auth = &service->auth,
                                             .max_connections = connection_limit(),
                                             .idle_ms = IDLE_MS,
                                             .stall_ms = STALL_MS,
                                             .tls = service->tls,
                                             .pool = service->parts.pool,
                                             .spool_directory =
                                                 store_directory(service->parts.store)};
    int socket = fcntl(service->socket, F_DUPFD_CLOEXEC, 0);

    if (socket < 0)
        return error_errno(err, "cannot listen");
    service->listener = listener_new(service->parts.base, socket, &options, err);
    return service->listener ? 0 : -1;
}
