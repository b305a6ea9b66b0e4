#include "server/service.h"

#include "api/api.h"
#include "api/cluster/handover.h"
#include "api/e2b/e2b.h"
#include "api/files.h"
#include "api/mcp/mcp.h"
#include "api/run_cache.h"
#include "base/clock.h"
#include "base/io/http_client.h"
#include "base/io/timer.h"
#include "base/json/write.h"
#include "base/log.h"
#include "server/archive/retention.h"
#include "server/cluster/cluster.h"
#include "server/config.h"
#include "server/corpora.h"
#include "server/generations.h"
#include "server/http/address.h"
#include "server/http/admission.h"
#include "server/http/cluster/access.h"
#include "server/http/cluster/gateway.h"
#include "server/http/listener.h"
#include "server/http/sessions.h"
#include "server/http/tls.h"
#include "server/jobs/retries.h"
#include "server/jobs/schedules/schedules.h"
#include "server/journal/seal.h"
#include "server/notify/metrics.h"
#include "server/notify/observer.h"
#include "server/notify/traces.h"
#include "server/notify/webhooks.h"
#include "server/runner/environment.h"
#include "server/runner/live.h"
#include "server/runner/runner.h"
#include "server/runtimes.h"
#include "server/sandbox/runtime.h"
#include "server/sandbox/sandbox.h"
#include "storage/blobs.h"
#include "storage/credentials/key.h"
#include "storage/directory/admin_key.h"
#include "storage/directory/restored.h"
#include "storage/directory/signing_key.h"
#include "storage/directory/trash.h"
#include "storage/store.h"
#include "web/web.h"

#include <event2/event.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

/* Longer than common proxies keep an idle connection, so that they are the ones to close it. */
#define COMPUTE_THREADS 4
#define IDLE_MS 120000
#define STALL_MS 30000
#define LAST_REPLIES_MS 5000
#define DRAIN_POLL_MS 50
#define MAX_CONNECTIONS 16384

static const int handled_signals[] = {SIGTERM, SIGINT, SIGHUP};

struct service {
    struct config config;
    struct buf corpora;
    struct services parts;
    struct generations *generations;
    struct notifiers notifiers;
    struct runner_observer observer;
    struct environment *environment;
    struct projects *projects;
    struct seal_key *key;
    struct credential_key *credential_key;
    struct live *live;
    struct http_client *client;
    struct api api;
    struct web web;
    struct route_table tables[4];
    struct auth auth;
    char *new_key_path; /* If this start made the key. */
    int socket;         /* Until the listener takes it. */
    char *url;
    struct listener *listener;
    struct event *signals[countof(handled_signals)];
    struct tls *tls;
    struct event *drain_poll; /* Once draining has begun. */
    int64_t drain_ends_ms;
    bool sweeps_all, temporary;
    bool had_terminal;
    bool phase_ended;
    bool hung_up; /* A SIGHUP has yet to be acted on. */
};

static void on_library_log(int severity, const char *message)
{
    log_warn(NULL, "libevent: %s", message);
}

static void prepare_process(void)
{
    struct rlimit files;
    int fd;

    /* If a standard stream is closed, a socket or the database would take its place. */
    while ((fd = open("/dev/null", O_RDWR)) >= 0 && fd <= STDERR_FILENO)
        continue;
    if (fd >= 0)
        close(fd);
    umask(077);
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
        files.rlim_cur = files.rlim_max;
        setrlimit(RLIMIT_NOFILE, &files);
    }
    event_set_log_callback(on_library_log);
}

/* Clients get half of the descriptors, so that they cannot starve runs. */
static int connection_limit(void)
{
    long half = sysconf(_SC_OPEN_MAX) / 2;

    return half > 0 && half < MAX_CONNECTIONS ? (int)half : MAX_CONNECTIONS;
}

static int configure(struct service *service, const struct service_options *options,
                     struct error *err)
{
    struct services *parts = &service->parts;
    struct config *config = &service->config;

    if (config_load(options->config_path, config, err) < 0)
        return -1;
    if (options->paused)
        config->max_active_runs = 0;
    log_set_level(config->log_level);
    if (options->temporary) {
        config->tls = (struct json){0};
        config->drain_seconds = config->retention_days = 0;
    }
    if (json_present(config->tls)) {
        service->tls = tls_new(config->tls, err);
        if (!service->tls)
            return config_blame(config, err);
    }
    parts->base = event_base_new();
    if (!parts->base)
        return error_errno(err, "cannot create the event loop");
    service->live = live_new();
    service->client = http_client_new(parts->base);
    service->generations = generations_new(parts, service->client, config, options->model, err);
    if (!service->generations)
        return -1;
    service->notifiers.webhooks = webhooks_new(parts->base, config->webhooks, err);
    if (!service->notifiers.webhooks)
        return config_blame(config, err);
    service->notifiers.traces = traces_new(parts->base, service->client, config->otlp,
                                           generations_models(service->generations), err);
    if (!service->notifiers.traces)
        return json_present(config->otlp) ? config_blame(config, err) : -1;
    return 0;
}

static int recover_trash(struct db *db, void *directory, struct error *err)
{
    int count = trash_recover(db, directory, err);

    if (count > 0)
        log_warn(NULL, "files that the database names were moved back from the trash: %d", count);
    return count < 0 ? -1 : 0;
}

static int open_store(struct service *service, const struct service_options *options,
                      struct error *err)
{
    const char *chosen = options->data_directory;
    scoped_free char *directory = chosen ? xstrdup(chosen) : config_default_data_directory(err);
    const struct identity_waivers waivers = {.older_database = options->restored,
                                             .admin_key = config_has_admin_key()};
    const char *url = config_database_url();
    struct services *parts = &service->parts;

    /* It would take projects from the servers there, and drop them when its command ends. */
    if (url && options->temporary)
        return error_set(err, ERR_CONFLICT, "invalid_configuration",
                         "no server is running, and a command starts none on a shared database. "
                         "Set REPRISE_URL, run `reprise serve`, or unset " DATABASE_URL_VARIABLE);
    if (directory)
        parts->store =
            store_open(parts->base, &(struct store_options){directory, url, waivers}, err);
    if (!parts->store)
        return -1;
    struct store *shared = store_is_shared(parts->store) ? parts->store : NULL;
    parts->blobs = blobs_open(parts->base, directory, store_reserve(parts->store), shared, err);
    if (!parts->blobs)
        return -1;
    return shared ? 0 : store_read_at_start(parts->store, recover_trash, directory, err);
}

struct restore {
    bool is_copy;
    struct restored_runs count;
};

static int mark_restored(struct db *db, void *arg, struct error *err)
{
    struct restore *restore = arg;

    return restored_mark(db, restore->is_copy, err) < 0 ? -1
                                                        : restored_count(db, &restore->count, err);
}

static int check_restore(struct service *service, bool is_copy, struct error *err)
{
    struct restore restore = {is_copy};

    if (store_write_at_start(service->parts.store, mark_restored, &restore, err) < 0)
        return -1;
    if (restore.count.runs)
        log_warn(NULL,
                 "restored from a backup; runs: %" PRId64 ", unfinished: %" PRId64 ". They and "
                 "their forks ask before each write, until `reprise restored --clear`. "
                 "Schedules that came with them stay paused until each is resumed",
                 restore.count.runs, restore.count.unfinished);
    return 0;
}

static int open_corpora(struct service *service, struct error *err)
{
    if (corpora_load(service->parts.blobs, service->config.corpora, &service->corpora, err) < 0)
        return config_blame(&service->config, err);
    return 0;
}

static int open_sandboxes(struct service *service, struct error *err)
{
    struct services *parts = &service->parts;
    struct policy usual;

    if (policy_read((struct json){0}, &service->config.ceiling, &usual, err) < 0)
        return config_blame(&service->config, err);
    parts->runtimes = runtime_catalog(&service->config, store_directory(parts->store));
    runtime_warn_of_outdated(parts->runtimes);
    parts->usual = sandbox_spec_of(&usual);
    struct stat data;
    if (stat(store_directory(parts->store), &data) < 0)
        return error_errno(err, "cannot read %s", store_directory(parts->store));
    /* A server on a copy of the data must not take this one's sandboxes for its own leftovers. */
    scoped_free char *instance =
        xprintf("%s %ju", store_instance(parts->store), (uintmax_t)data.st_ino);
    parts->sandboxes =
        sandbox_pool_new(parts->base, service->config.sandbox, &parts->usual, instance, err);
    if (!parts->sandboxes)
        return *err->field ? config_blame(&service->config, err) : -1;
    return sandbox_pool_check(parts->sandboxes, err);
}

static int adopt_key(struct db *db, void *store, struct error *err)
{
    return admin_key_adopt(db, store_directory(store), err);
}

static int load_key(struct service *service, struct error *err)
{
    struct store *store = service->parts.store;
    const char *directory = store_directory(store);
    scoped_free char *key = config_admin_key(directory, err);

    if (!key && err->kind == ERR_NOT_FOUND && admin_key_create(directory, err) == 0) {
        service->new_key_path = config_admin_key_path(directory);
        key = config_admin_key(directory, err);
    }
    if (!key)
        return -1;
    auth_init(&service->auth, key);
    return store_write_at_start(store, adopt_key, store, err);
}

static void end_phase(void *arg)
{
    struct service *service = arg;

    service->phase_ended = true;
}

static void stop(struct service *service)
{
    if (service->drain_poll)
        event_del(service->drain_poll);
    service->api.stopping = true;
    store_stop_waiting(service->parts.store);
    log_info(NULL, "shutting down; unfinished runs go on at the next start");
    listener_stop_accepting(service->listener);
    runner_stop(service->api.runner, end_phase, service);
}

static void on_drain_poll(evutil_socket_t fd, short what, void *arg)
{
    struct service *service = arg;

    if (!runner_drain(service->api.runner) || clock_monotonic_ms() >= service->drain_ends_ms)
        stop(service);
}

static void start_draining(struct service *service)
{
    log_info(NULL, "draining; active runs: %d", runner_drain(service->api.runner));
    service->drain_ends_ms = clock_monotonic_ms() + service->config.drain_seconds * 1000;
    service->drain_poll = event_new(service->parts.base, -1, EV_PERSIST, on_drain_poll, service);
    timer_start(service->drain_poll, DRAIN_POLL_MS);
}

static void reload_certificate(struct tls *tls)
{
    struct error err;

    if (tls_reload(tls, &err) < 0)
        log_error(NULL, "keeping the old certificate: %s", err.message);
    else
        log_info(NULL, "reloaded the certificate");
}

/* Serves all who have asked so far. It runs the loop, so whoever asks meanwhile needs another. */
static void reload(struct service *service)
{
    scoped_free struct request **askers = service->api.reloads;
    size_t count = service->api.reload_count;
    scoped_buf struct buf needs_restart = {0};
    struct error err = {0};

    service->api.reloads = NULL;
    service->api.reload_count = 0;
    service->hung_up = false;
    if (service->tls)
        reload_certificate(service->tls);
    bool failed = generations_reload(service->generations, &needs_restart, &err) < 0;
    if (failed) {
        log_error(NULL, "keeping the old configuration: %s", err.message);
    } else {
        environment_renew(service->environment, &service->parts);
        runner_renew_catalogs(service->api.runner);
        traces_set_models(service->notifiers.traces, generations_models(service->generations));
        log_info(NULL, "reloaded the configuration");
    }
    if (json_count(json_of(&needs_restart)))
        log_warn(NULL, "these settings change only at a restart: %s", needs_restart.data);
    for (size_t i = 0; i < count; i++)
        reload_answer(askers[i], json_of(&needs_restart), failed ? &err : NULL);
}

static void on_signal(evutil_socket_t number, short what, void *arg)
{
    struct service *service = arg;

    /* SIGHUP also comes when a terminal closes. */
    if (number == SIGHUP && (!service->had_terminal || isatty(STDERR_FILENO)))
        service->hung_up = !service->api.stopping;
    else if (service->api.stopping)
        _exit(128 + number);
    else if (number == SIGTERM && service->config.drain_seconds && !service->drain_poll)
        start_draining(service);
    else
        stop(service);
}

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
    service->key = signing_key_open(store_directory(parts->store), err);
    if (!service->key)
        return -1;
    service->credential_key =
        credential_key_open(store_directory(parts->store), config->credential_key, err);
    if (!service->credential_key)
        return -1;
    service->environment = environment_new(parts);
    api->runner = runner_new(&(struct runner_parts){service->environment,
                                                    &service->observer,
                                                    service->projects,
                                                    service->key,
                                                    service->live,
                                                    config->max_active_runs,
                                                    {config->keep_seconds * 1000, config->keep_mb},
                                                    {service->credential_key,
                                                     config->credential_retention_seconds * 1000}},
                             err);
    if (!api->runner)
        return -1;
    api->retries = retries_new(parts->base, parts->store, api->runner);
    api->schedules = schedules_new(&(struct schedules_parts){
        parts->store, api->runner, service->projects, service->credential_key, service->temporary});
    api->retention = retention_new(&(struct retention_parts){
        parts->base, parts->store, parts->blobs, api->runner, json_of(&service->corpora),
        config->retention_days, .paused = !config->max_active_runs,
        .sweeps_all = service->sweeps_all});
    return 0;
}

static int start_serving(struct service *service, struct error *err)
{
    struct event_base *base = service->parts.base;
    struct offload *pool = service->parts.pool = offload_new(base, COMPUTE_THREADS, err);
    const struct listener_options options = {.tables = service->tables,
                                             .auth = &service->auth,
                                             .max_connections = connection_limit(),
                                             .idle_ms = IDLE_MS,
                                             .stall_ms = STALL_MS,
                                             .tls = service->tls,
                                             .pool = pool,
                                             .spool_directory =
                                                 store_directory(service->parts.store)};

    service->api = (struct api){.base = base,
                                .store = service->parts.store,
                                .cluster = cluster_new(base, service->parts.store),
                                .blobs = service->parts.blobs,
                                .live = service->live,
                                .run_cache = run_cache_new(),
                                .sandboxes = service->parts.sandboxes,
                                .auth = &service->auth};
    if (!pool || open_projects(service, err) < 0 || start_runner(service, err) < 0)
        return -1;
    service->auth.store = service->parts.store;
    service->auth.projects = service->projects;
    service->auth.admission = admission_new(&service->auth);
    if (auth_load_keys(&service->auth, err) < 0)
        return -1;
    metrics_start();
    webhooks_start(service->notifiers.webhooks, service->parts.store);
    service->tables[0] = (struct route_table){api_routes, &service->api};
    add_browser(service);
    add_e2b(service);
    if (store_is_shared(service->parts.store))
        add_forwarding(service);
    service->listener = listener_new(base, service->socket, &options, err);
    service->socket = -1;
    if (!service->listener)
        return -1;
    for (size_t i = 0; i < countof(handled_signals); i++) {
        service->signals[i] = evsignal_new(base, handled_signals[i], on_signal, service);
        evsignal_add(service->signals[i], NULL);
    }
    return 0;
}

static int bind_address(struct service *service, struct address *address, struct error *err)
{
    service->socket = address_listen(address, err);
    service->url = address_url(address, service->tls ? "https" : "http");
    return service->socket < 0 ? -1 : 0;
}

struct service *service_open(const struct service_options *options, struct error *err)
{
    const char *listen = options->listen ? options->listen : CONFIG_DEFAULT_LISTEN;
    struct service *service = xalloc(sizeof(*service));
    struct address address;

    service->socket = -1;
    service->sweeps_all = options->sweeps_all;
    service->temporary = options->temporary;
    prepare_process();
    service->had_terminal = isatty(STDERR_FILENO);
    if (address_parse(listen, &address, err) < 0 || configure(service, options, err) < 0 ||
        open_store(service, options, err) < 0 ||
        check_restore(service, options->restored, err) < 0 || open_corpora(service, err) < 0 ||
        bind_address(service, &address, err) < 0 || open_sandboxes(service, err) < 0 ||
        generations_discover(service->generations, err) < 0 || load_key(service, err) < 0 ||
        start_serving(service, err) < 0) {
        service_close(service);
        return NULL;
    }
    if (service->new_key_path)
        log_info(NULL, "made an administrator's key, in %s", service->new_key_path);
    return service;
}

const char *service_url(const struct service *service)
{
    return service->url;
}

char *service_sign_in_link(struct service *service)
{
    struct new_ticket link;

    access_issue_ticket(&service->auth, TICKET_LINK, service->auth.admin_digest, &link, NULL, NULL);
    return xprintf("%s" LINK_PATH "%s", service->url, link.token);
}

static void run_phase(struct service *service)
{
    while (!service->phase_ended && event_base_loop(service->parts.base, EVLOOP_ONCE) == 0)
        while (service->hung_up || service->api.reload_count)
            reload(service);
    service->phase_ended = false;
}

void service_run(struct service *service)
{
    run_phase(service); /* Until the runner has stopped. */
    /* Whoever waits for a run that has just ended gets its answer, not a refusal. */
    store_drain(service->parts.store);
    listener_drain(service->listener, LAST_REPLIES_MS, end_phase, service);
    run_phase(service);
    traces_flush(service->notifiers.traces);
}

void service_close(struct service *service)
{
    struct services *parts = &service->parts;

    /* From here on the loop does not run, so a signal has its default effect. */
    for (size_t i = 0; i < countof(service->signals); i++)
        if (service->signals[i])
            event_free(service->signals[i]);
    if (service->drain_poll)
        event_free(service->drain_poll);
    listener_free(service->listener);
    tls_free(service->tls);
    uploads_free(&service->api);
    mcp_calls_end(&service->api);
    handover_stop(service->api.handover);
    if (service->socket >= 0)
        close(service->socket);
    if (service->api.runner)
        runner_stop(service->api.runner, NULL, NULL);
    retries_free(service->api.retries);
    e2b_timeouts_free(service->api.e2b_timeouts);
    service->api.e2b_timeouts = NULL;
    schedules_free(service->api.schedules);
    retention_free(service->api.retention);
    /* A batch that is being stored reads the runner. */
    if (service->api.runner)
        store_drain(parts->store);
    runner_free(service->api.runner);
    cluster_free(service->api.cluster);
    offload_free(parts->pool);
    environment_free(service->environment);
    sandbox_pool_free(parts->sandboxes);
    /* Pages that are still being written read runtimes and blobs. */
    if (parts->store)
        store_drain(parts->store);
    webhooks_free(service->notifiers.webhooks);
    traces_free(service->notifiers.traces);
    sessions_free(service->auth.sessions);
    runtimes_free(parts->runtimes);
    blobs_close(parts->blobs);
    store_close(parts->store);
    gateway_free(service->auth.gateway);
    access_free(service->auth.access);
    handover_free(service->api.handover);
    live_free(service->live);
    run_cache_free(service->api.run_cache);
    admission_free(service->auth.admission);
    map_free_with_values(&service->auth.keys);
    seal_key_free(service->key);
    credential_key_free(service->credential_key);
    generations_free(service->generations);
    http_client_free(service->client);
    if (parts->base)
        event_base_free(parts->base);
    config_free(&service->config);
    buf_free(&service->corpora);
    free(service->new_key_path);
    free(service->url);
    free(service);
}
