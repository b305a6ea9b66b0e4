#include "cli/commands/directory/key_replace.h"

#include "base/mem.h"
#include "cli/client/client.h"
#include "cli/commands/commands.h"
#include "cli/terminal.h"
#include "server/config.h"
#include "storage/directory/admin_key.h"
#include "storage/directory/identity.h"
#include "storage/directory/signing_key.h"
#include "storage/shared_keys.h"

#include <inttypes.h>
#include <string.h>

static int report_resealing(const struct resealing *done)
{
    say(stdout, "Former public key: %s\nNew public key:    %s\nRuns sealed again: %" PRId64 ".\n",
        *done->former ? done->former : "none", done->current, done->sealed);
    if (!done->skipped)
        return STATUS_OK;
    say(stderr, "reprise: runs whose old seal is bad: %" PRId64 "; `reprise check` names them\n",
        done->skipped);
    return STATUS_FAILED;
}

static int replace_shared_key(const char *path, bool is_signing, bool accepts_loss,
                              struct error *err)
{
    scoped_key_secrets struct key_secrets secrets = {0};
    scoped_directory struct directory database = {0};
    struct resealing done;

    if (config_key_secrets(path, &secrets, err) < 0)
        return -1;
    if (!is_signing && !secrets.secret)
        return usage_error(err, "with REPRISE_DATABASE_URL, this needs " SECRET_VARIABLE
                                ", and the new key in REPRISE_API_KEY. If you have the old key, "
                                "restart each server with it in " PREVIOUS_KEY_VARIABLE " instead");
    if (directory_connect(&database, config_database_url(), err) < 0)
        return -1;
    if (is_signing)
        return shared_keys_replace_signing(database.db, &secrets, accepts_loss, &done, err) < 0
                   ? -1
                   : report_resealing(&done);
    if (shared_keys_replace_admin(database.db, &secrets, err) < 0)
        return -1;
    say(stdout, "Servers now start with the key in REPRISE_API_KEY. Restart each with it.\n");
    return STATUS_OK;
}

int key_replace(const struct args *args, struct error *err)
{
    const char *which = args->operand_count == 2 ? args->operands[1] : "";
    bool is_signing = strcmp(which, "signing") == 0;
    const struct identity_waivers keys = {.signing_key = true, .admin_key = true};
    scoped_directory struct directory directory = {0};
    bool accepts_loss = args_value(args, "accept-loss");
    struct resealing done;

    if (!is_signing && strcmp(which, "admin") != 0)
        return usage_error(err, "expected replace signing, or replace admin");
    if (args_value(args, "scopes") || args_value(args, "project") || args_value(args, "config") ||
        args_value(args, "json"))
        return usage_error(err, "replace takes only --data");
    if (accepts_loss && !(is_signing && config_database_url()))
        return usage_error(err, "--accept-loss is for replace signing, with REPRISE_DATABASE_URL");
    scoped_free char *path = data_directory(args, err);
    if (path && config_database_url())
        return replace_shared_key(path, is_signing, accepts_loss, err);
    /* If it is the database that is wrong, the key must stay. */
    if (!path || directory_open(&directory, path, DIRECTORY_ALONE, err) < 0 ||
        directory_require_owner(&directory, err) < 0 || identity_check(&directory, keys, err) < 0)
        return -1;
    if (is_signing)
        return signing_key_replace(&directory, &done, err) < 0 ? -1 : report_resealing(&done);
    if (admin_key_replace(&directory, err) < 0)
        return -1;
    say(stdout, "The new key is in %s/" ADMIN_KEY_FILE ".\n", path);
    return STATUS_OK;
}
