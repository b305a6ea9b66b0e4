#include "base/file.h"
#include "base/json/write.h"
#include "cli/client/transfer.h"
#include "cli/commands/commands.h"
#include "cli/terminal.h"
#include "server/archive/export_reader.h"

#include <inttypes.h>
#include <string.h>

struct audit {
    const struct args *args;
    struct client *client; /* NULL until a run needs it. */
    int checked, invalid, deleted, too_new;
    bool all_projects;
    char project[NAME_SIZE]; /* Of the run in hand, if the server has said. */
};

static void report(struct audit *audit, const char *key, const char *name, struct json found)
{
    bool valid = json_true(json_get(found, "valid"));
    int64_t bad_event = json_int(json_get(found, "first_bad_event"), 0);
    scoped_free char *problem = one_line(json_get(found, "problem"), KIB);
    scoped_free char *signer = one_line(json_at(json_get(found, "signers"), 0), DIGEST_SIZE);
    scoped_buf struct buf line = {0};

    audit->checked++;
    audit->invalid += !valid;
    if (args_value(audit->args, "json")) {
        json_open(&line, NULL, '{');
        json_put_str(&line, key, name);
        if (*audit->project)
            json_put_str(&line, "project", audit->project);
        json_put_members(&line, found, NULL);
        json_close(&line, '}');
        say_json(stdout, json_of(&line));
    } else if (valid) {
        bool sealed = json_true(json_get(found, "sealed"));
        say(stdout, "%s: valid, %" PRId64 " events, %s%s\n", name,
            json_int(json_get(found, "events"), 0), sealed ? "sealed by " : "not yet ended",
            sealed ? signer : "");
    } else if (bad_event) {
        say(stdout, "%s: INVALID from event %" PRId64 ": %s\n", name, bad_event, problem);
    } else {
        say(stdout, "%s: INVALID: %s\n", name, problem);
    }
    if (!valid && !line.len && *audit->project)
        say(stdout, "  in the project %s\n", audit->project);
}

static int read_export(struct export_reader *reader, const char *path, struct error *err)
{
    scoped_buf struct buf part = {0};
    scoped_fd int fd = open_input(path, err);

    do {
        if (fd < 0 || file_read_part(fd, path, MIB, &part, err) < 0 ||
            export_reader_feed(reader, buf_str(&part), part.len, err) < 0)
            return -1;
    } while (part.len);
    return export_reader_end(reader, err);
}

static int verify_file(struct audit *audit, const char *path, struct error *err)
{
    struct export_reader *reader = export_reader_new(NULL);
    const struct verification *found = export_reader_findings(reader);
    bool has_verdict = read_export(reader, path, err) == 0 || found->problem.code;
    scoped_buf struct buf text = {0};

    if (has_verdict) {
        verification_write(&text, found);
        report(audit, "file", path, json_of(&text));
    }
    export_reader_free(reader);
    return has_verdict ? 0 : -1;
}

static struct client *client_of(struct audit *audit, struct error *err)
{
    if (!audit->client)
        audit->client = client_open(audit->args, CLIENT_BRIEF, err);
    return audit->client;
}

static int verify_run(struct audit *audit, const char *id, struct error *err)
{
    scoped_response struct response found = {0};
    char code[NAME_SIZE];

    if (!client_of(audit, err) ||
        client_get(audit->client, &found, err, "/v1/runs/%s/verification%s", id,
                   audit->all_projects ? "?all_projects=true" : "") < 0) {
        json_copy(json_get(found.json, "code"), code, sizeof(code));
        if (args_value(audit->args, "all") && strcmp(code, JOURNAL_TOO_NEW) == 0) {
            audit->too_new++;
            return 0;
        }
        /* It was listed a moment ago. */
        if (!args_value(audit->args, "all") || strcmp(err->code, "refused") != 0 ||
            strcmp(code, "not_found") != 0)
            return -1;
        audit->deleted++;
        return 0;
    }
    report(audit, "run", id, found.json);
    return 0;
}

static int verify_all(struct audit *audit, struct error *err)
{
    scoped_response struct response page = {0};
    char id[ID_SIZE] = "";

    if (!client_of(audit, err))
        return -1;
    audit->all_projects =
        client_get(audit->client, &page, err, "/v1/runs?all_projects=true&limit=1") == 0;
    if (!audit->all_projects && err->kind != ERR_FORBIDDEN)
        return -1;
    if (!audit->all_projects)
        say(stderr, "Only this key's project is checked; the server's administrator checks all.\n");
    do {
        if (client_get(audit->client, &page, err, "/v1/runs?all_projects=%s%s%s",
                       audit->all_projects ? "true" : "false", *id ? "&cursor=" : "", id) < 0)
            return -1;
        struct json runs = json_get(page.json, "data");
        json_each (run, runs) {
            if (!id_valid("run", json_copy(json_get(run, "id"), id, sizeof(id))))
                return error_set(err, ERR_UNAVAILABLE, "refused", "the list has a bad id");
            json_copy(json_get(run, "project"), audit->project, NAME_SIZE);
            if (verify_run(audit, id, err) < 0)
                return -1;
        }
    } while (json_present(json_get(page.json, "next_cursor")));
    say(stderr, "%d of %d runs are valid\n", audit->checked - audit->invalid, audit->checked);
    if (audit->too_new)
        say(stderr, "Skipped, as a newer Reprise wrote them: %d\n", audit->too_new);
    if (audit->deleted)
        say(stderr, "Skipped, as they were deleted meanwhile: %d\n", audit->deleted);
    return 0;
}

static int verify(const struct args *args, struct error *err)
{
    struct audit audit = {args};
    bool all = args_value(args, "all");

    if (all == (args->operand_count > 0))
        return usage_error(err, "give either runs and files, or --all");
    int status = all ? verify_all(&audit, err) : 0;
    for (size_t i = 0; i < args->operand_count && status == 0; i++) {
        const char *name = args->operands[i];
        status =
            id_valid("run", name) ? verify_run(&audit, name, err) : verify_file(&audit, name, err);
    }
    client_release(&audit.client);
    if (status < 0)
        return -1;
    return audit.invalid ? STATUS_FAILED : STATUS_OK;
}

static const struct flag flags[] = {
    {"all", NULL, "Check every run of every project that the key can see"},
    {0},
};

const struct subcommand verify_subcommand = {
    .name = "verify",
    .summary = "Check that runs or exports have not been changed",
    .syntax = {"[RUN|FILE]...", 0, SIZE_MAX},
    .syntax.about =
        "Checks each one's chain of hashes, its seal and its files, and names the first bad\n"
        "event. A FILE from `reprise export` needs no server.\n\n"
        "Exit status: 0 all are valid, 1 one is not, 2 could not be checked.",
    .syntax.groups = {flags, client_flags},
    .act = verify,
};
