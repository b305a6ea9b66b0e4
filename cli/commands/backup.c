#include "storage/backup.h"
#include "base/mem.h"
#include "cli/client/client.h"
#include "cli/commands/commands.h"
#include "cli/terminal.h"

#include <inttypes.h>

static const struct flag flags[] = {
    {"data", "DIR", "The data directory to copy; by default, as for serve"},
    {0},
};

static int backup(const struct args *args, struct error *err)
{
    scoped_free char *directory = data_directory(args, err);
    struct backup_report report;

    if (!directory || backup_take(directory, args->operands[0], &report, err) < 0)
        return -1;
    say(stdout, "Copied to %s. Runs: %" PRId64 ", files: %" PRId64 ".\n", args->operands[0],
        report.runs, report.blobs);
    if (report.unfinished)
        say(stdout,
            "Unfinished runs: %" PRId64 ". In a restored server they ask before they write.\n",
            report.unfinished);
    if (!report.missing)
        return STATUS_OK;
    say(stderr, "reprise: files missing from %s: %" PRId64 "; `reprise verify` names them\n",
        directory, report.missing);
    return STATUS_FAILED;
}

const struct subcommand backup_subcommand = {
    .name = "backup",
    .summary = "Copy the data directory, even while it is in use",
    .syntax = {"DIR", 1, 1},
    .syntax.about = "Makes DIR, a consistent copy of the database, the files and the keys.\n"
                    "To restore it: reprise serve --data DIR; then see `reprise restored`.\n\n"
                    "Exit status: 0 copied, 1 copied but the original lacks files, 2 not copied.",
    .syntax.groups = {flags},
    .act = backup,
};
