/* reprise backup: a checked copy of the data directory. */
#include "server/archive/backup.h"
#include "base/mem.h"
#include "cli/client/client.h"
#include "cli/commands/commands.h"
#include "cli/commands/directory/damage_output.h"
#include "cli/terminal.h"
#include "server/config.h"

#include <inttypes.h>

static const struct flag flags[] = {
    {"data", "DIR", "The data directory to copy; by default, as for serve"},
    {"base", "BACKUP", "Share files with this earlier backup, and leave it as it is"},
    {0},
};

static int back_up(const struct args *args, struct error *err)
{
    scoped_free char *directory = data_directory(args, err);
    scoped_damage_report struct damage_report report = {print_problem};
    struct backup backup = {directory, args->operands[0], args_value(args, "base")};

    if (config_database_url())
        return error_set(err, ERR_INVALID, "usage",
                         "REPRISE_DATABASE_URL is set, so runs, files and keys are all in "
                         "PostgreSQL: back it up with pg_dump, or by archiving its log. To copy a "
                         "data directory that has its own database, unset that variable");
    if (!directory || backup_take(&backup, &report, err) < 0)
        return -1;
    scoped_free char *kept = backup.kept;
    say(stdout, "Copied to %s. Files copied anew: %" PRId64 ".\n", backup.target,
        backup.copied_files);
    print_damage_summary(&report);
    if (report.unfinished)
        say(stdout,
            "Unfinished runs: %" PRId64 ". In a restored server they ask before they write.\n",
            report.unfinished);
    if (kept)
        say(stdout, "The earlier backup may have what this one lacks, so it is kept as %s.\n",
            kept);
    if (!report.problems)
        return STATUS_OK;
    say(stderr, "reprise: %s is damaged; see `reprise check --help`\n", directory);
    return STATUS_FAILED;
}

const struct subcommand backup_subcommand = {
    .name = "backup",
    .summary = "Copy the data directory, even while it is in use",
    .syntax = {"DIR", 1, 1},
    .syntax.about =
        "Makes DIR, a checked copy of the database, the files and the keys at one moment.\n"
        "If DIR is an earlier backup, it is brought up to date, and its files are not\n"
        "copied again. To use a backup, see `reprise restore`.\n\n"
        "Exit status: 0 copied, 1 copied but the original is damaged, 2 not copied.",
    .syntax.groups = {flags},
    .act = back_up,
};
