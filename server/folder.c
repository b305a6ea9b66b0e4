#include "server/folder.h"

#include "base/mem.h"
#include "server/journal/files/manifest.h"

#include <errno.h>
#include <fts.h>
#include <string.h>

static int add_entry(struct folder *folder, const char *root, const FTSENT *entry,
                     struct error *err)
{
    bool unreadable =
        entry->fts_info == FTS_DNR || entry->fts_info == FTS_NS || entry->fts_info == FTS_ERR;

    if (unreadable) {
        errno = entry->fts_errno;
        return error_errno(err, "cannot read %s", entry->fts_path);
    }
    if (entry->fts_level == FTS_ROOTLEVEL || entry->fts_info == FTS_D || entry->fts_info == FTS_DP)
        return 0;
    const char *name = entry->fts_path + strlen(root);
    if (entry->fts_info != FTS_F) {
        *array_push(folder->skipped, folder->skipped_count) = xstrdup(name);
        return 0;
    }
    const char *fault = manifest_path_fault(name, strlen(name));
    if (fault)
        return error_set(err, ERR_INVALID, "invalid_field", "the name of %s %s", entry->fts_path,
                         fault);
    if (folder->count == MANIFEST_MAX_FILES)
        return error_set(err, ERR_TOO_LARGE, "too_large", "%s has more than %d files", root,
                         MANIFEST_MAX_FILES);
    *array_push(folder->files, folder->count) = xstrdup(name);
    return 0;
}

static int by_bytes(const void *left, const void *right)
{
    return strcmp(*(char *const *)left, *(char *const *)right);
}

int folder_read(const char *path, struct folder *folder, struct error *err)
{
    /* The slash follows a link, and refuses what is not a folder. */
    scoped_free char *root =
        xprintf("%s%s", path, *path && path[strlen(path) - 1] != '/' ? "/" : "");
    FTS *walk = fts_open((char *[]){root, NULL}, FTS_PHYSICAL | FTS_NOCHDIR, NULL);
    int status = 0;

    if (!walk)
        return error_errno(err, "cannot read %s", path);
    for (const FTSENT *entry; status == 0 && (entry = fts_read(walk));)
        status = add_entry(folder, root, entry, err);
    if (status == 0 && errno != 0)
        status = error_errno(err, "cannot read %s", path);
    fts_close(walk);
    if (folder->count)
        qsort((void *)folder->files, folder->count, sizeof(*folder->files), by_bytes);
    return status;
}

void folder_free(struct folder *folder)
{
    for (size_t i = 0; i < folder->count; i++)
        free(folder->files[i]);
    for (size_t i = 0; i < folder->skipped_count; i++)
        free(folder->skipped[i]);
    free((void *)folder->files);
    free((void *)folder->skipped);
    *folder = (struct folder){0};
}
