#include "cli/commands/directory/key_replace.h"

#include "base/mem.h"
#include "cli/client/client.h"
#include "cli/commands/commands.h"
#include "cli/terminal.h"
#include "storage/directory/admin_key.h"
#include "storage/directory/identity.h"
#include "storage/directory/signing_key.h"

#include <inttypes.h>
#include <string.h>

static int replace_signing_key(struct directory *directory, struct error *err)
{
    struct resealing done;

    if (signing_key_replace(directory, &done, err) < 0)
        return -1;
    say(stdout, "Former public key: %s\nNew public key:    %s\nRuns sealed again: %" PRId64 ".\n",
        *done.former ? done.former : "none", done.current, done.sealed);
    if (!done.skipped)
        return STATUS_OK;
    say(stderr, "reprise: runs whose old seal is bad: %" PRId64 "; `reprise check` names them\n",
        done.skipped);
    return STATUS_FAILED;
}

int key_replace(const struct args *args, struct error *err)
{
    const char *which = args->operand_count == 2 ? args->operands[1] : "";
    bool is_signing = strcmp(which, "signing") == 0;
    const struct identity_waivers keys = {.signing_key = true, .admin_key = true};
    scoped_directory struct directory directory = {0};

    if (!is_signing && strcmp(which, "admin") != 0)
        return usage_error(err, "expected replace signing, or replace admin");
    if (args_value(args, "scopes") || args_value(args, "project") || args_value(args, "config") ||
        args_value(args, "json"))
        return usage_error(err, "replace takes only --data");
    scoped_free char *path = data_directory(args, err);
    /* If it is the database that is wrong, the key must stay. */
    if (!path || directory_open(&directory, path, DIRECTORY_ALONE, err) < 0 ||
        directory_require_owner(&directory, err) < 0 || identity_check(&directory, keys, err) < 0)
        return -1;
    if (is_signing)
        return replace_signing_key(&directory, err);
    if (admin_key_replace(&directory, err) < 0)
        return -1;
    say(stdout, "The new key is in %s/" ADMIN_KEY_FILE ".\n", path);
    return STATUS_OK;
}
