#include "server/service/internal.h"

#include "base/log.h"
#include "server/cluster/cluster.h"
#include "server/http/tls.h"
#include "server/notify/traces.h"
#include "server/request/projects.h"

int service_describe(struct service *service, struct error *err)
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

void service_reload(struct service *service)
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
    service_describe(service, NULL);
    if (json_count(json_of(&needs_restart)))
        log_warn(NULL, "these settings change only at a restart: %s", needs_restart.data);
    for (size_t i = 0; i < count; i++)
        reload_answer(askers[i], json_of(&needs_restart), failed ? &err : NULL);
}
