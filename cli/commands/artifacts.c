#include "cli/commands/artifacts.h"

#include "base/json/write.h"
#include "cli/client/transfer.h"
#include "cli/terminal.h"
#include "storage/artifacts.h"

#include <unistd.h>

#define ROW "%-38s  %4s  %-8s  %10s  %s\n"

int require_artifact_id(const char *id, struct error *err)
{
    char run[ID_SIZE];

    return artifact_id_run(id, run)
               ? 0
               : usage_error(err, "'%s' is not an artifact's id; see `reprise artifacts RUN`", id);
}

static void print_row(struct json artifact)
{
    scoped_free char *id = one_line(json_get(artifact, "id"), ID_SIZE);
    scoped_free char *step = one_line(json_get(artifact, "step"), 20);
    scoped_free char *status = one_line(json_get(artifact, "status"), 20);
    scoped_free char *size = one_line(json_get(artifact, "size"), 20);
    scoped_free char *path = one_line(json_get(artifact, "path"), MANIFEST_MAX_PATH);

    say(stdout, ROW, id, step, status, size, path);
}

static int list(const struct args *args, struct error *err)
{
    const char *run = run_operand(args, err);
    scoped_client struct client *client = run ? client_open(args, CLIENT_BRIEF, err) : NULL;
    scoped_buf struct buf artifacts = {0};

    scoped_free char *path = client ? xprintf("/v1/runs/%s/artifacts?limit=1000", run) : NULL;
    if (!client || client_list(client, path, INT64_MAX, &artifacts, err) < 0)
        return -1;
    if (args_value(args, "json")) {
        say_json(stdout, json_of(&artifacts));
        return STATUS_OK;
    }
    printf(ROW, "ID", "STEP", "STATUS", "BYTES", "PATH");
    json_each (artifact, json_of(&artifacts))
        print_row(artifact);
    return STATUS_OK;
}

static int download(const struct args *args, struct error *err)
{
    const char *output = args_value(args, "output");

    if (require_artifact_id(args->operands[0], err) < 0)
        return -1;
    if (!output && isatty(STDOUT_FILENO))
        return usage_error(err, "a file's bytes could steer the terminal; give --output FILE");
    scoped_client struct client *client = client_open(args, CLIENT_BRIEF, err);
    scoped_free char *path = xprintf("/v1/artifacts/%s/content", args->operands[0]);
    return !client || download_file(client, path, output, err) < 0 ? -1 : STATUS_OK;
}

static int promote(const struct args *args, struct error *err)
{
    const char *id = args->operands[0];
    scoped_response struct response artifact = {0};

    if (require_artifact_id(id, err) < 0)
        return -1;
    scoped_client struct client *client = client_open(args, CLIENT_BRIEF, err);
    if (!client ||
        client_post(client, JSON_LITERAL("{}"), &artifact, err, "/v1/artifacts/%s/promote", id) < 0)
        return -1;
    if (args_value(args, "json"))
        say_json(stdout, artifact.json);
    else
        print_row(artifact.json);
    return STATUS_OK;
}

const struct subcommand artifacts_subcommand = {
    .name = "artifacts",
    .summary = "List the files that a run made",
    .syntax.operands = "RUN",
    .syntax.min_operands = 1,
    .syntax.max_operands = 1,
    .syntax.about = "Lists the files that the run's steps left in /outputs, oldest first.",
    .syntax.groups = {client_flags},
    .act = list,
};

static const struct flag download_flags[] = {
    {"output", "FILE", "Write to this file, not to standard output", .letter = 'o'},
    {0},
};

const struct subcommand download_subcommand = {
    .name = "download",
    .summary = "Save an artifact",
    .syntax.operands = "ARTIFACT",
    .syntax.min_operands = 1,
    .syntax.max_operands = 1,
    .syntax.about = "Downloads an artifact's bytes.",
    .syntax.groups = {download_flags, client_flags},
    .act = download,
};

const struct subcommand promote_subcommand = {
    .name = "promote",
    .summary = "Let an artifact be another run's input",
    .syntax.operands = "ARTIFACT",
    .syntax.min_operands = 1,
    .syntax.max_operands = 1,
    .syntax.about = "Promotes an artifact for good, and records who did so and when.",
    .syntax.groups = {client_flags},
    .act = promote,
};
