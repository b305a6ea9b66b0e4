/* reprise restore: a data directory from a backup, once that has been checked. */
#include "server/archive/restore.h"
#include "base/mem.h"
#include "cli/client/client.h"
#include "cli/commands/commands.h"
#include "cli/commands/directory/damage_output.h"
#include "cli/terminal.h"
#include "server/config.h"

#include <inttypes.h>

static const struct flag flags[] = {
    {"data", "DIR", "The data directory to make; by default, as for serve"},
    {"accept-loss", NULL, "Restore it even if it is damaged"},
    {0},
};

static int restore(const struct args *args, struct error *err)
{
    scoped_free char *directory = data_directory(args, err);
    scoped_damage_report struct damage_report report = {print_problem};

    if (config_database_url())
        return error_set(err, ERR_INVALID, "usage",
                         "REPRISE_DATABASE_URL is set: stop every server, restore PostgreSQL with "
                         "pg_restore or to a point in time, and start them with `reprise serve "
                         "--restored`. To restore a data directory, unset that variable; `reprise "
                         "migrate` then copies it into PostgreSQL");
    int restored = directory ? restore_directory(args->operands[0], directory,
                                                 args_value(args, "accept-loss"), &report, err)
                             : -1;
    if (restored < 0)
        return -1;
    print_damage_summary(&report);
    if (!restored)
        return error_set(err, ERR_CONFLICT, "data_damaged",
                         "nothing was restored, as %s is damaged. Use another backup, mend this "
                         "one with `reprise check --mend`, or give --accept-loss",
                         args->operands[0]);
    say(stdout,
        "Restored to %s. Unfinished runs: %" PRId64 ". They ask before they write; see "
        "`reprise restored --help`.\n",
        directory, report.unfinished);
    return report.problems ? STATUS_FAILED : STATUS_OK;
}

const struct subcommand restore_subcommand = {
    .name = "restore",
    .summary = "Check a backup, and make a data directory from it",
    .syntax = {"BACKUP", 1, 1},
    .syntax.about =
        "Checks every run and file of BACKUP as it copies them, and leaves BACKUP as it is.\n"
        "The data directory must be new or empty. Run this as the server's user.\n\n"
        "Exit status: 0 restored, 1 restored with damage, 2 not restored.",
    .syntax.groups = {flags},
    .act = restore,
};
