#include "cli/client/attach.h"

#include "base/json/write.h"
#include "cli/client/input.h"
#include "cli/client/transfer.h"
#include "cli/commands/artifacts.h"
#include "cli/terminal.h"
#include "server/folder.h"
#include "server/journal/files/manifest.h"

#include <string.h>
#include <sys/stat.h>

const struct flag attach_flags[] = {
    {"var", "NAME=VALUE", "A Python global: JSON, or else text", .repeatable = true},
    {"input", "PATH", "Upload this file or folder, to be read in /inputs", .repeatable = true},
    {"artifact", "ID", "Put this promoted artifact in /inputs", .repeatable = true},
    {"corpus", "NAME", "Put this corpus of the server's in /inputs", .repeatable = true},
    {0},
};

static int put_upload(struct buf *body, struct client *client, const char *path, const char *name,
                      struct error *err)
{
    const char *fault = manifest_path_fault(name, strlen(name));
    struct blob blob;

    if (fault)
        return usage_error(err, "the name of %s %s", path, fault);
    if (upload_file(client, path, &blob, err) < 0)
        return -1;
    json_open(body, NULL, '{');
    json_put_str(body, "path", name);
    json_put_str(body, "file", blob.digest);
    json_close(body, '}');
    return 0;
}

/* The folder's own name, also when it is given as "data/" or ".". */
static char *folder_name(const char *path)
{
    scoped_free char *given = xstrdup(path);
    scoped_free char *real = realpath(path, NULL);

    for (size_t len = strlen(given); len > 0 && given[len - 1] == '/';)
        given[--len] = '\0';
    const char *name = basename(given);
    return xstrdup(real && manifest_path_fault(name, strlen(name)) ? basename(real) : name);
}

static int put_folder(struct buf *body, struct client *client, const char *root, struct error *err)
{
    scoped_folder struct folder folder = {0};
    scoped_free char *base = folder_name(root);

    if (folder_read(root, &folder, err) < 0)
        return -1;
    for (size_t i = 0; i < folder.skipped_count; i++)
        say(stderr, "Leaving out %s/%s, which is not a regular file\n", base, folder.skipped[i]);
    if (!folder.count)
        return usage_error(err, "%s has no files", root);
    for (size_t i = 0; i < folder.count; i++) {
        scoped_free char *path = xprintf("%s/%s", root, folder.files[i]);
        scoped_free char *name = xprintf("%s/%s", base, folder.files[i]);
        if (put_upload(body, client, path, name, err) < 0)
            return -1;
    }
    return 0;
}

static int put_path(struct buf *body, struct client *client, const char *path, struct error *err)
{
    struct stat status;

    if (stat(path, &status) < 0)
        return error_errno(err, "cannot read %s", path);
    return S_ISDIR(status.st_mode) ? put_folder(body, client, path, err)
                                   : put_upload(body, client, path, basename(path), err);
}

static int put_artifact(struct buf *body, struct client *client, const char *id, struct error *err)
{
    scoped_response struct response artifact = {0};

    if (require_artifact_id(id, err) < 0 ||
        client_get(client, &artifact, err, "/v1/artifacts/%s", id) < 0)
        return -1;
    json_open(body, NULL, '{');
    json_put(body, "path", json_get(artifact.json, "path"));
    json_put_str(body, "artifact", id);
    json_close(body, '}');
    return 0;
}

int put_inputs(struct buf *body, struct client *client, const struct args *args, struct error *err)
{
    const char *given;

    if (!args_value(args, "input") && !args_value(args, "artifact") && !args_value(args, "corpus"))
        return 0;
    json_open(body, "inputs", '[');
    for (size_t i = 0; (given = args_nth(args, "input", i)); i++)
        if (put_path(body, client, given, err) < 0)
            return -1;
    for (size_t i = 0; (given = args_nth(args, "artifact", i)); i++)
        if (put_artifact(body, client, given, err) < 0)
            return -1;
    for (size_t i = 0; (given = args_nth(args, "corpus", i)); i++) {
        json_open(body, NULL, '{');
        json_put_str(body, "corpus", given);
        json_close(body, '}');
    }
    json_close(body, ']');
    return 0;
}

int put_variables(struct buf *body, const struct args *args, struct error *err)
{
    const char *given;

    json_open(body, "variables", '{');
    for (size_t i = 0; (given = args_nth(args, "var", i)); i++) {
        const char *equals = strchr(given, '=');
        if (!equals)
            return usage_error(err, "--var takes NAME=VALUE, not '%s'", given);
        scoped_free char *name = xmemdup(given, (size_t)(equals - given));
        if (put_json_or_text(body, name, equals + 1, err) < 0)
            return -1;
    }
    json_close(body, '}');
    return 0;
}
