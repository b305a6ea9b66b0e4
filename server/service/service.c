#include "server/service/internal.h"

#include "api/cluster/handover.h"
#include "api/e2b/e2b.h"
#include "api/files.h"
#include "api/mcp/mcp.h"
#include "api/run_cache.h"
#include "base/io/http_client.h"
#include "base/log.h"
#include "server/archive/retention.h"
#include "server/cluster/cluster.h"
#include "server/cluster/outage.h"
#include "server/http/admission.h"
#include "server/http/cluster/access.h"
#include "server/http/cluster/gateway.h"
#include "server/http/listener.h"
#include "server/http/sessions.h"
#include "server/http/tls.h"
#include "server/jobs/retries.h"
#include "server/jobs/schedules/schedules.h"
#include "server/journal/seal.h"
#include "server/notify/traces.h"
#include "server/notify/webhooks.h"
#include "server/runner/live.h"
#include "server/sandbox/runtime.h"
#include "server/sandbox/sandbox.h"
#include "server/service/shutdown.h"
#include "storage/blobs.h"
#include "storage/credentials/key.h"
#include "storage/store.h"

#include <event2/event.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#define LAST_REPLIES_MS 5000
#define REOPEN_PAUSE_MS 500

static const int handled_signals[SERVICE_SIGNALS] = {SIGTERM, SIGINT, SIGHUP};

/* SIGTERM or SIGINT, if one came while no service was there to take it. */
static volatile sig_atomic_t missed_signal;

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

static int start_serving(struct service *service, struct error *err)
{
    cluster_observe(service->api.cluster,
                    &(struct lease_observer){.deposed = on_deposed, .arg = service});
    if (service_describe(service, err) < 0 || service_listen(service, err) < 0)
        return -1;
    service->shutdown =
        shutdown_new(&service->api, &(struct shutdown_handlers){on_closing, end_phase, service});
    for (size_t i = 0; i < countof(handled_signals); i++) {
        service->signals[i] =
            evsignal_new(service->parts.base, handled_signals[i], on_signal, service);
        evsignal_add(service->signals[i], NULL);
    }
    return 0;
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
    if (service_open_resources(service, err) < 0 || service_wire(service, err) < 0 ||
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
            service_reload(service);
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
    /* Its local MCP servers may hold writes, so they go before it says that it has stopped. */
    generations_free(service->generations);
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
