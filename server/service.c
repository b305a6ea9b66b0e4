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
#include "server/cluster/outage.h"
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
#include "server/membership.h"
#include "server/notify/metrics.h"
#include "server/notify/observer.h"
#include "server/notify/traces.h"
#include "server/notify/webhooks.h"
#include "server/request/projects.h"
#include "server/runner/environment.h"
#include "server/runner/live.h"
#include "server/runner/runner.h"
#include "server/runtimes.h"
#include "server/sandbox/runtime.h"
#include "server/sandbox/sandbox.h"
#include "server/shutdown.h"
#include "storage/blobs.h"
#include "storage/credentials/key.h"
#include "storage/directory/admin_key.h"
#include "storage/directory/restored.h"
#include "storage/directory/signing_key.h"
#include "storage/directory/trash.h"
#include "storage/shared_keys.h"
#include "storage/store.h"
#include "web/web.h"

#include <event2/event.h>
#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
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
#define REOPEN_PAUSE_MS 500
#define MAX_CONNECTIONS 16384

static const int handled_signals[] = {SIGTERM, SIGINT, SIGHUP};

/* SIGTERM or SIGINT, if one came while no service was there to take it. */
static volatile sig_atomic_t missed_signal;

struct service {
    struct service_options options;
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
    struct address address;
    int socket; /* The listener has a copy. */
    char *url, *advertised;
    struct listener *listener;
    struct event *signals[countof(handled_signals)];
    struct tls *tls;
    struct shutdown *shutdown;
    bool is_deposed, is_reopening;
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
    if (parts->store)
        service->api.cluster = cluster_new(parts->base, parts->store, err);
    if (!service->api.cluster)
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

/* A server on a copy of the data, or on the same shared database, must not take this one's
 * sandboxes for its own leftovers. */
static char *name_instance(const struct store *store, struct error *err)
{
    struct statx data;

    if (statx(AT_FDCWD, store_directory(store), 0, STATX_INO | STATX_BTIME, &data) < 0) {
        error_errno(err, "cannot read %s", store_directory(store));
        return NULL;
    }
    scoped_free char *name = xprintf("%s %ju", store_instance(store), (uintmax_t)data.stx_ino);
    if (!store_is_shared(store))
        return xstrdup(name);
    /* Directories on different volumes often have one inode number. A device's may change. */
    return data.stx_mask & STATX_BTIME
               ? xprintf("%s %jd.%u", name, (intmax_t)data.stx_btime.tv_sec, data.stx_btime.tv_nsec)
               : xprintf("%s %u:%u", name, data.stx_dev_major, data.stx_dev_minor);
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
    scoped_free char *instance = name_instance(parts->store, err);
    if (!instance)
        return -1;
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

struct joining {
    const struct key_secrets *secrets;
    const char *credential_key;
    struct shared_keys *keys;
};

static int join_keys(struct db *db, void *arg, struct error *err)
{
    const struct joining *joining = arg;

    return shared_keys_join(db, joining->secrets, joining->credential_key, joining->keys, err);
}

/* First of all, so that a server with the wrong secret changes nothing. */
static int load_shared_keys(struct service *service, struct error *err)
{
    struct store *store = service->parts.store;
    scoped_key_secrets struct key_secrets secrets = {0};
    scoped_shared_keys struct shared_keys keys = {0};
    struct joining joining = {&secrets, service->config.credential_key, &keys};

    if (config_key_secrets(store_directory(store), &secrets, err) < 0 ||
        store_write_at_start(store, join_keys, &joining, err) < 0)
        return -1;
    auth_init(&service->auth, secrets.admin_key);
    if (secrets.previous_admin_key)
        sha256_hex(secrets.previous_admin_key, strlen(secrets.previous_admin_key),
                   service->auth.previous_admin_digest);
    service->key = seal_key_parse(&keys.signing);
    service->credential_key =
        credential_key_open(store_directory(store), buf_str(&keys.credentials), err);
    return service->credential_key ? 0 : -1;
}

static int load_own_keys(struct service *service, struct error *err)
{
    struct store *store = service->parts.store;
    const char *directory = store_directory(store);

    if (store_is_shared(store))
        return 0;
    scoped_free char *key = config_admin_key(directory, err);
    if (!key && err->kind == ERR_NOT_FOUND && admin_key_create(directory, err) == 0) {
        service->new_key_path = config_admin_key_path(directory);
        key = config_admin_key(directory, err);
    }
    if (!key)
        return -1;
    auth_init(&service->auth, key);
    if (store_write_at_start(store, adopt_key, store, err) < 0)
        return -1;
    service->key = signing_key_open(directory, err);
    if (service->key)
        service->credential_key =
            credential_key_open(directory, service->config.credential_key, err);
    return service->credential_key ? 0 : -1;
}

static void end_phase(void *arg)
{
    struct service *service = arg;

    service->phase_ended = true;
}

static void on_closing(void *arg)
{
    struct service *service = arg;

    listener_stop_accepting(service->listener);
    close_indirect(&service->socket);
    service->socket = -1;
}

static void on_deposed(void *arg)
{
    struct service *service = arg;

    log_error(NULL, "this server was deposed, and others have its projects");
    service->is_deposed = true;
    end_phase(service);
}

/* Joins the other servers if `err` is given, and else tells them what has changed. */
static int describe(struct service *service, struct error *err)
{
    scoped_buf struct buf key = {0}, projects = {0};

    if (service->tls)
        tls_put_key_digest(service->tls, &key);
    projects_list(service->projects, &projects);
    const struct cluster_profile profile = {
        {service->advertised, buf_str(&key)}, buf_str(&projects), !service->config.max_active_runs};
    if (err)
        return cluster_join(service->api.cluster, &profile, err);
    cluster_describe(service->api.cluster, &profile);
    return 0;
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
    describe(service, NULL);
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
    else if (!shutdown_begin(service->shutdown,
                             number == SIGTERM ? service->config.drain_seconds * 1000 : 0))
        _exit(128 + number);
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
                                .cluster = service->api.cluster,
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
    webhooks_start(service->notifiers.webhooks, service->parts.store, service->api.cluster);
    service->tables[0] = (struct route_table){api_routes, &service->api};
    add_browser(service);
    add_e2b(service);
    if (store_is_shared(service->parts.store))
        add_forwarding(service);
    cluster_observe(service->api.cluster,
                    &(struct lease_observer){.deposed = on_deposed, .arg = service});
    if (describe(service, err) < 0)
        return -1;
    int socket = fcntl(service->socket, F_DUPFD_CLOEXEC, 0);
    if (socket < 0)
        return error_errno(err, "cannot listen");
    service->listener = listener_new(base, socket, &options, err);
    if (!service->listener)
        return -1;
    service->shutdown =
        shutdown_new(&service->api, &(struct shutdown_handlers){on_closing, end_phase, service});
    for (size_t i = 0; i < countof(handled_signals); i++) {
        service->signals[i] = evsignal_new(base, handled_signals[i], on_signal, service);
        evsignal_add(service->signals[i], NULL);
    }
    return 0;
}

static int bind_address(struct service *service, struct error *err)
{
    struct store *store = service->parts.store;

    if (service->socket < 0 && (service->socket = address_listen(&service->address, err)) < 0)
        return -1;
    service->url = address_url(&service->address, service->tls ? "https" : "http");
    if (!store_is_shared(store))
        return 0;
    service->advertised = membership_url(store, service->options.advertised, &service->address,
                                         service->tls != NULL, err);
    return service->advertised ? 0 : -1;
}

/* `socket` is borrowed, and listens on the address already; or it is -1. */
static struct service *open_on(const struct service_options *options, const struct address *address,
                               int socket, struct error *err)
{
    struct service *service = xalloc(sizeof(*service));

    service->options = *options;
    service->address = *address;
    service->socket = socket < 0 ? -1 : fcntl(socket, F_DUPFD_CLOEXEC, 0);
    service->is_reopening = socket >= 0;
    prepare_process();
    service->had_terminal = isatty(STDERR_FILENO);
    if (configure(service, options, err) < 0 || open_store(service, options, err) < 0 ||
        (store_is_shared(service->parts.store) && load_shared_keys(service, err) < 0) ||
        check_restore(service, options->restored, err) < 0 || open_corpora(service, err) < 0 ||
        bind_address(service, err) < 0 || open_sandboxes(service, err) < 0 ||
        generations_discover(service->generations, err) < 0 || load_own_keys(service, err) < 0 ||
        start_serving(service, err) < 0) {
        service_close(service);
        return NULL;
    }
    if (service->new_key_path)
        log_info(NULL, "made an administrator's key, in %s", service->new_key_path);
    service->is_reopening = false;
    return service;
}

struct service *service_open(const struct service_options *options, struct error *err)
{
    struct address address;

    return address_parse(options->listen ?: CONFIG_DEFAULT_LISTEN, &address, err) < 0
               ? NULL
               : open_on(options, &address, -1, err);
}

/* Connections wait in the socket's backlog meanwhile. */
struct service *service_reopen(struct service *service, struct error *err)
{
    struct service_options options = service->options;
    const struct address address = service->address;
    scoped_fd int socket = service->socket;

    /* --restored was for the first start. The heartbeat may have failed to mark a later loss. */
    options.restored = store_lost_commits(service->parts.store);
    service->socket = -1;
    service->is_reopening = true;
    service_close(service);
    for (bool has_told = false; !missed_signal; has_told = true) {
        service = open_on(&options, &address, socket, err);
        if (service && missed_signal)
            raise(missed_signal);
        if (service || !error_is_outage(err))
            return service;
        if (!has_told)
            log_error(NULL, "waits for the database, to join again: %s", err->message);
        poll(NULL, 0, REOPEN_PAUSE_MS);
    }
    err->code = NULL;
    return NULL;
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

bool service_run(struct service *service)
{
    run_phase(service); /* Until the runner has stopped, or the server is deposed. */
    if (service->is_deposed) {
        service->api.stopping = true;
        listener_stop_accepting(service->listener);
        runner_stop(service->api.runner, NULL, NULL);
    }
    /* Whoever waits for a run that has just ended gets its answer, not a refusal. */
    store_drain(service->parts.store);
    listener_drain(service->listener, LAST_REPLIES_MS, end_phase, service);
    run_phase(service);
    traces_flush(service->notifiers.traces);
    return service->is_deposed && !shutdown_has_begun(service->shutdown);
}

static void note_signal(int number)
{
    if (number != SIGHUP)
        missed_signal = number;
}

void service_close(struct service *service)
{
    struct services *parts = &service->parts;

    /* From here on the loop does not run, so a signal has its default effect, or is kept. */
    for (size_t i = 0; i < countof(service->signals); i++) {
        if (service->signals[i])
            event_free(service->signals[i]);
        signal(handled_signals[i], service->is_reopening ? note_signal : SIG_DFL);
    }
    cluster_detach(service->api.cluster);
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
    shutdown_free(service->shutdown);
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
    cluster_free(service->api.cluster);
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
    free(service->advertised);
    free(service);
}
