/* Tries each part that a server needs, as the server would use it. */
#include "base/io/http_client.h"
#include "base/mem.h"
#include "cli/client/client.h"
#include "cli/commands/commands.h"
#include "cli/commands/doctor/finding.h"
#include "cli/commands/doctor/model_checks.h"
#include "cli/commands/doctor/probes.h"
#include "server/config.h"
#include "server/egress/oauth.h"
#include "server/model/model.h"
#include "server/request/webhook_config.h"
#include "server/tools/tools.h"
#include "storage/diagnosis.h"
#include "storage/shared_keys.h"
#include "storage/space/disk.h"
#include "storage/store.h"

#include <errno.h>
#include <event2/event.h>
#include <inttypes.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

#define FULL_BYTES ((int64_t)(64 * KIB))

struct doctor {
    const struct args *args;
    struct config config;
    struct event_base *base;
    struct http_client *http;
    bool failed;
};

static void fail(struct doctor *doctor, const char *part, const struct error *err,
                 const char *remedy)
{
    doctor->failed = true;
    report("FAIL", part, "%s", err->message);
    report("", "", "Remedy: %s", remedy);
}

static int read_configuration(struct doctor *doctor, struct error *err)
{
    if (config_load(args_value(doctor->args, "config"), &doctor->config, err) < 0)
        return -1;
    struct tools *tools = tools_new(doctor->http, doctor->config.tools, err);
    bool valid =
        tools && tools_add_servers(tools, doctor->base, doctor->config.mcp_servers, err) == 0;
    tools_free(tools);
    struct webhook_list webhooks = {0};
    valid = valid && webhook_list_read(doctor->config.webhooks, &webhooks, err) == 0;
    webhook_list_free(&webhooks);
    return valid ? 0 : config_blame(&doctor->config, err);
}

static bool check_configuration(struct doctor *doctor)
{
    struct error err;

    if (read_configuration(doctor, &err) < 0) {
        fail(doctor, "configuration", &err,
             "correct it (see docs/operations/configuration.md); the sandbox and models are "
             "checked then");
        return false;
    }
    report("ok", "configuration", "%s",
           doctor->config.path ? doctor->config.path : "no file, so the defaults");
    return true;
}

static void check_data(struct doctor *doctor)
{
    struct error err = {0};
    scoped_free char *directory = data_directory(doctor->args, &err);
    const struct identity_waivers waivers = {.admin_key = config_has_admin_key()};

    if (!directory)
        fail(doctor, "data", &err, "name a directory with --data");
    else if (store_inspect(directory, waivers, &err) == 0)
        report("ok", "data", "%s", directory);
    else if (err.kind == ERR_NOT_FOUND)
        report("ok", "data", "%s has no runs yet", directory);
    else if (strcmp(err.code, "data_damaged") == 0)
        fail(doctor, "data", &err, "docs/operations/backups.md has the steps");
    else if (strcmp(err.code, "data_too_new") == 0)
        fail(doctor, "data", &err, "upgrade Reprise, or choose another directory with --data");
    else
        fail(doctor, "data", &err, "let this user write there, or choose another with --data");
}

static void on_diagnosis(void *arg, enum severity severity, const char *part, const char *finding,
                         const char *remedy)
{
    static const char *const marks[] = {"ok", "note", "warn", "FAIL"};
    struct doctor *doctor = arg;

    doctor->failed |= severity == SEVERITY_FAIL;
    report(marks[severity], part, "%s", finding);
    if (*remedy)
        report("", "", "Remedy: %s", remedy);
}

/* The data directory is then only scratch space. */
static void check_database(struct doctor *doctor)
{
    struct error err;
    scoped_free char *directory = data_directory(doctor->args, &err);
    scoped_key_secrets struct key_secrets secrets = {0};

    if (directory && access(directory, R_OK | W_OK | X_OK) < 0 && errno != ENOENT) {
        error_errno(&err, "cannot write to %s", directory);
        fail(doctor, "data", &err, "let this user write there, or choose another with --data");
    } else if (!directory) {
        fail(doctor, "data", &err, "name a directory with --data");
    }
    bool has_secrets = directory && config_key_secrets(directory, &secrets, &err) == 0;
    if (directory && !has_secrets && err.kind != ERR_NOT_FOUND)
        fail(doctor, "keys", &err, "correct it");
    diagnose_database(config_database_url(), has_secrets ? &secrets : NULL, on_diagnosis, doctor);
}

static void check_disk(struct doctor *doctor)
{
    static const char remedy[] = "free some space, or delete runs (see docs/operations/backups.md)";
    struct error err;
    scoped_free char *directory = data_directory(doctor->args, &err);
    struct disk disk;

    if (!directory || disk_measure(directory, &disk, &err) < 0)
        return;
    if (disk.free < FULL_BYTES) {
        disk_full(directory, &err);
        fail(doctor, "disk", &err, remedy);
        return;
    }
    bool is_low = disk_is_low(&disk);
    report(is_low ? "warn" : "ok", "disk", "%" PRId64 " of %" PRId64 " MiB are free where %s is",
           disk.free / (int64_t)MIB, disk.size / (int64_t)MIB, directory);
    if (is_low)
        report("", "", "Remedy: %s", remedy);
}

static void check_mcp_servers(struct doctor *doctor)
{
    struct error err;
    struct oauth *oauth = oauth_new(doctor->http, doctor->config.oauth_clients, &err);
    struct tools *tools = tools_new(doctor->http, doctor->config.tools, &err);

    if (tools && oauth &&
        tools_add_servers(tools, doctor->base, doctor->config.mcp_servers, &err) == 0) {
        tools_try_servers(tools, oauth);
        json_each_member (key, state, tools_servers(tools)) {
            scoped_free char *name = one_line(key, FINDING_WIDTH);
            scoped_free char *fault = json_strdup(json_get(state, "error"));
            if (!fault) {
                report("ok", "mcp", "%s offers %zu tools", name,
                       json_count(json_get(state, "tools")));
                continue;
            }
            error_set(&err, ERR_UNAVAILABLE, "tool_unavailable", "%s: %s", name, fault);
            fail(doctor, "mcp", &err,
                 "check its command or url; a slow one needs start_timeout_seconds "
                 "(docs/reference/tools/mcp.md)");
        }
    }
    tools_free(tools);
    oauth_free(oauth);
}

static void report_sandbox(struct json info)
{
    scoped_free char *backend = one_line(json_get(info, "backend"), FINDING_WIDTH);
    scoped_free char *python = one_line(json_get(info, "python"), FINDING_WIDTH);
    struct json limits = json_get(info, "limits");

    report("ok", "sandbox", "%s, Python %s; its limits are enforced thus:", backend, python);
    json_each_member (key, value, limits) {
        scoped_free char *name = one_line(key, FINDING_WIDTH);
        scoped_free char *means = one_line(value, FINDING_WIDTH);
        report("", "", "%s: %s", name, means);
    }
}

static void run_probes(struct doctor *doctor, struct sandbox_pool *pool, struct sandbox_spec spec)
{
    struct error err;
    scoped_free char *named = data_directory(doctor->args, &err);
    scoped_free char *data = named ? realpath(named, NULL) : NULL;
    scoped_free char *database = data ? xprintf("%s/reprise.db", data) : NULL;
    scoped_free char *config = doctor->config.path ? realpath(doctor->config.path, NULL) : NULL;
    const char *paths[] = {config, database, NULL};
    struct probe_site site = {doctor->base, pool, spec, config ? paths : paths + 1};

    for (const struct probe *probe = probes; probe->name; probe++) {
        fflush(stdout);
        if (probe->run(&site, &err) == 0)
            report("ok", probe->name, "%s", probe->finding);
        else
            fail(doctor, probe->name, &err,
                 "see docs/operations/sandbox.md before running untrusted code");
    }
}

/* Returns the spec of the sandboxes that runs mostly get, so that it is those that are probed. */
static struct sandbox_spec check_forking(struct sandbox_pool *pool, const struct policy *usual)
{
    struct sandbox_spec fresh = sandbox_spec_of(usual), forked = fresh;
    struct error why;

    snprintf(forked.project, sizeof(forked.project), DEFAULT_PROJECT);
    if (usual->fresh_interpreter) {
        error_set(&why, ERR_INVALID, "not_forked", "policy_ceiling asks for that");
    } else if (sandbox_pool_check_forking(pool, &forked, &why) == 0) {
        report("ok", "forking", "%s", "sandboxes are forked from a warm template");
        return forked;
    }
    report(why.kind == ERR_INVALID ? "ok" : "warn", "forking",
           "each sandbox starts a fresh interpreter: %s", why.message);
    return fresh;
}

static const char *sandbox_remedy(struct json backend)
{
    if (json_is(backend, "docker"))
        return "it needs Docker's own engine, which Podman cannot stand in for; see "
               "docs/operations/docker.md";
    if (json_is(backend, "kubernetes"))
        return "nodes must allow user namespaces and hold the seccomp profile, which GKE "
               "Autopilot, EKS Auto Mode and Bottlerocket's defaults do not; see "
               "docs/operations/kubernetes.md";
    return "on Debian and Ubuntu, scripts/start installs what is needed; see "
           "docs/operations/sandbox.md";
}

static void check_sandbox(struct doctor *doctor)
{
    struct policy usual = {0};
    struct sandbox_pool *pool = NULL;
    struct error err;

    if (policy_read((struct json){0}, &doctor->config.ceiling, &usual, &err) == 0) {
        struct sandbox_spec spec = sandbox_spec_of(&usual);
        pool = sandbox_pool_new(doctor->base, doctor->config.sandbox, &spec, "doctor", &err);
    }
    if (pool && sandbox_pool_check(pool, &err) == 0) {
        report_sandbox(sandbox_pool_info(pool));
        run_probes(doctor, pool, check_forking(pool, &usual));
    } else {
        fail(doctor, "sandbox", &err, sandbox_remedy(json_get(doctor->config.sandbox, "backend")));
    }
    sandbox_pool_free(pool);
}

static void check_models(struct doctor *doctor)
{
    struct error err;
    struct models *models = models_new(doctor->base, doctor->http, doctor->config.models,
                                       args_value(doctor->args, "model"), &err);

    if (!models) {
        fail(doctor, "model", &err, "docs/reference/agents/models.md says how to name a model");
        return;
    }
    struct json described = models_describe(models);
    if (json_count(described) == 0)
        report("note", "model", "%s",
               "none is named, so only scripts can run; set OPENAI_API_KEY or ANTHROPIC_API_KEY, "
               "and pass --model");
    const char *named = args_value(doctor->args, "model");
    if (named && *named)
        doctor->failed |= !model_check_abilities(
            doctor->base, models, json_get(described, named).text ? named : "default");
    else
        json_each_member (key, value, described) {
            scoped_free char *name = json_strdup(key);
            doctor->failed |= !model_check_reply(doctor->base, models, name);
        }
    models_free(models);
}

static int examine(const struct args *args, struct error *err)
{
    struct doctor doctor = {.args = args, .base = event_base_new()};

    signal(SIGPIPE, SIG_IGN);
    doctor.http = http_client_new(doctor.base);
    bool configured = check_configuration(&doctor);
    (config_database_url() ? check_database : check_data)(&doctor);
    check_disk(&doctor);
    if (configured) {
        check_sandbox(&doctor);
        check_mcp_servers(&doctor);
        check_models(&doctor);
    }
    http_client_free(doctor.http);
    event_base_free(doctor.base);
    config_free(&doctor.config);
    return doctor.failed ? STATUS_FAILED : STATUS_OK;
}

static const struct flag flags[] = {
    {"config", "FILE", "The configuration to check"},
    {"data", "DIR", "The data directory to check"},
    {"model", "NAME", "Try what this model can do; named as for `reprise serve`"},
    {0},
};

const struct subcommand doctor_subcommand = {
    .name = "doctor",
    .summary = "Check that this machine can serve",
    .syntax.about =
        "Checks the configuration and the data directory, tests the sandbox, and sends\n"
        "each model one tiny request. With --model, that model alone gets six, one of them\n"
        "of up to 16,000 tokens. With REPRISE_DATABASE_URL, it checks that database too.\n"
        "Exit status: 0 all is well, 1 a check failed.",
    .syntax.groups = {flags},
    .act = examine,
};
