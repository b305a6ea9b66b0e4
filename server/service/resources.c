#include "server/service/internal.h"

#include "base/io/http_client.h"
#include "base/log.h"
#include "server/cluster/cluster.h"
#include "server/corpora.h"
#include "server/http/tls.h"
#include "server/notify/traces.h"
#include "server/notify/webhooks.h"
#include "server/runner/live.h"
#include "server/runtimes.h"
#include "server/sandbox/sandbox.h"
#include "server/service/membership.h"
#include "storage/blobs.h"
#include "storage/directory/restored.h"
#include "storage/directory/trash.h"
#include "storage/store.h"

#include <event2/event.h>
#include <fcntl.h>
#include <inttypes.h>
#include <sys/stat.h>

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

int service_open_resources(struct service *service, struct error *err)
{
    const struct service_options *options = &service->options;

    if (configure(service, options, err) < 0 || open_store(service, options, err) < 0)
        return -1;
    bool is_shared = store_is_shared(service->parts.store);
    /* First of all, so that a server with the wrong secret changes nothing. */
    if (is_shared && service_load_shared_keys(service, err) < 0)
        return -1;
    if (check_restore(service, options->restored, err) < 0 || open_corpora(service, err) < 0 ||
        bind_address(service, err) < 0 || open_sandboxes(service, err) < 0 ||
        generations_discover(service->generations, err) < 0)
        return -1;
    return is_shared ? 0 : service_load_own_keys(service, err);
}
