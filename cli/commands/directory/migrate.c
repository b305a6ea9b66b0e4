/* reprise migrate: from a data directory to PostgreSQL. */
#include "base/clock.h"
#include "base/mem.h"
#include "cli/client/client.h"
#include "cli/commands/commands.h"
#include "cli/commands/directory/damage_output.h"
#include "cli/terminal.h"
#include "server/archive/migration.h"
#include "server/config.h"

#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#define TERMINAL_MS 100
#define LOG_MS 5000

static const struct flag flags[] = {
    {"data", "DIR", "The data directory to copy; by default, as for serve"},
    {"scratch", "DIR", "Where to upgrade a copy of an older database; $TMPDIR or /var/tmp"},
    {0},
};

/* A terminal gets one line for each stage, which is rewritten. A log gets one every few seconds. */
struct meter {
    const char *stage;
    int64_t done, total, shown_ms;
    bool is_shown;
};

static void show(struct meter *meter, bool is_last)
{
    bool is_terminal = isatty(STDERR_FILENO);

    if (meter->is_shown && !is_terminal)
        return;
    fprintf(stderr, "%s%s", is_terminal ? "\033[K" : "", meter->stage);
    if (meter->done || meter->total)
        fprintf(stderr, ": %" PRId64, meter->done);
    if (meter->total)
        fprintf(stderr, " of %" PRId64 " (%" PRId64 "%%)", meter->total,
                100 * meter->done / meter->total);
    fputc(is_terminal && !is_last ? '\r' : '\n', stderr);
    meter->is_shown = true;
    meter->shown_ms = clock_monotonic_ms();
}

static void on_progress(void *arg, const char *stage, int64_t done, int64_t total)
{
    struct meter *meter = arg;
    bool is_new = stage != meter->stage;

    if (is_new && meter->stage)
        show(meter, true);
    *meter = (struct meter){stage, done, total, meter->shown_ms,
                            meter->is_shown && !is_new && done == meter->done};
    int64_t waited = clock_monotonic_ms() - meter->shown_ms;
    if (is_new || (waited >= TERMINAL_MS && (waited >= LOG_MS || isatty(STDERR_FILENO))))
        show(meter, false);
}

static void tell_problem(const char *run, const char *problem)
{
    if (isatty(STDERR_FILENO))
        fputs("\033[K", stderr);
    print_problem(run, problem);
}

static void print_result(const struct migration *migration, const struct damage_report *report)
{
    if (migration->was_finished) {
        say(stdout, "%s has been migrated already. Nothing was changed.\n", migration->directory);
        return;
    }
    say(stdout, "Migrated and verified. Rows: %" PRId64 ".\n", migration->rows);
    print_damage_summary(report);
    if (report->problems || migration->unfit_texts)
        say(stdout, "The directory had that damage already, and the database now has it too.\n");
    if (migration->unfit_texts)
        say(stdout,
            "Damaged texts that PostgreSQL cannot hold: %" PRId64
            ". Their bytes are in the table transfer_damage.\n",
            migration->unfit_texts);
    if (report->unfinished)
        say(stdout, "Unfinished runs: %" PRId64 ". They go on when a server starts.\n",
            report->unfinished);
}

static void print_next_steps(const struct migration *migration)
{
    scoped_free char *key_file = config_admin_key_path(migration->directory);

    say(stdout,
        "\nNever serve %s again: its waiting runs and its schedules would go on in both places, "
        "and write twice.\n\n"
        "Start each server with a new, empty --data, the same configuration, and:\n"
        "  REPRISE_DATABASE_URL    as it is now\n"
        "  REPRISE_API_KEY         %s%s\n%s",
        migration->directory, config_has_admin_key() ? "as it is now" : "the key in ",
        config_has_admin_key() ? "" : key_file,
        migration->secrets->secret ? "  " SECRET_VARIABLE "  as it is now\n" : "");
}

static int explain_failure(const struct migration *migration, struct error *err)
{
    if (!migration->has_begun)
        return -1;
    return error_set(err, err->kind, err->code, "%s. No server can use the database yet. %s",
                     err->message,
                     strcmp(err->code, "data_damaged") == 0
                         ? "Drop it, and start again with an empty one"
                         : "Run this command again, and it goes on where it stopped");
}

static int migrate(const struct args *args, struct error *err)
{
    scoped_free char *directory = data_directory(args, err);
    scoped_damage_report struct damage_report report = {tell_problem};
    scoped_key_secrets struct key_secrets secrets = {0};
    const char *temporary = getenv("TMPDIR");
    struct meter meter = {0};
    struct migration migration = {
        .directory = directory,
        .url = config_database_url(),
        .scratch = args_value(args, "scratch")
                       ?: temporary && *temporary ? temporary
                                                  : "/var/tmp",
        .secrets = &secrets,
        .waivers.admin_key = config_has_admin_key(),
        .progress = on_progress,
        .arg = &meter,
    };

    if (!migration.url)
        return usage_error(err, "set REPRISE_DATABASE_URL to an empty PostgreSQL database");
    if (!directory || config_key_secrets(directory, &secrets, err) < 0)
        return -1;
    int status = migration_run(&migration, &report, err);
    show(&meter, true);
    if (status < 0)
        return explain_failure(&migration, err);
    print_result(&migration, &report);
    print_next_steps(&migration);
    return report.problems || migration.unfit_texts ? STATUS_FAILED : STATUS_OK;
}

const struct subcommand migrate_subcommand = {
    .name = "migrate",
    .summary = "Copy a data directory into PostgreSQL",
    .syntax = {"", 0, 0},
    .syntax.about =
        "Copies the runs, files and keys into the empty database of REPRISE_DATABASE_URL,\n"
        "and verifies them. Stop the server first. The directory is not changed, and must\n"
        "not be served afterwards. If this is cut off, run it again.\n\n"
        "Exit status: 0 copied, 1 copied but the original is damaged, 2 not copied.",
    .syntax.groups = {flags},
    .act = migrate,
};
