#include "server/archive/backup.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/mem.h"
#include "server/archive/directory_copy.h"
#include "storage/directory/meta.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define TARGET_RULE "must be new, an empty directory, or an earlier backup of the same directory"

/* The backup that is at the target. Its lock keeps out a server, and another backup. */
struct earlier_backup {
    struct directory directory;
    char fingerprint[DIGEST_SIZE];
    bool is_ahead; /* As after the original was restored from an older one. */
};

static int unfit_target(const char *target, const char *why, struct error *err)
{
    return error_set(err, ERR_CONFLICT, "data_foreign", "%s " TARGET_RULE ", but %s", target, why);
}

static bool is_part(const char *name)
{
    static const char *const parts[] = {
        ".", "..", DATABASE_FILE, SIGNING_KEY_FILE, ADMIN_KEY_FILE, BLOBS_FOLDER,
    };

    for (size_t i = 0; i < countof(parts); i++)
        if (strcmp(name, parts[i]) == 0)
            return true;
    return false;
}

/* Whatever else is there would go with the earlier backup. */
static int require_only_parts(const char *target, struct error *err)
{
    DIR *listing = opendir(target);
    int status = 0;

    if (!listing)
        return error_errno(err, "%s " TARGET_RULE, target);
    for (const struct dirent *entry; status == 0 && (entry = readdir(listing));) {
        scoped_free char *why = xprintf("it holds %s", entry->d_name);
        status = is_part(entry->d_name) ? 0 : unfit_target(target, why, err);
    }
    closedir(listing);
    return status;
}

static int open_earlier(const struct directory *source, const char *target,
                        struct earlier_backup *earlier, struct error *err)
{
    struct directory *directory = &earlier->directory;

    if (require_only_parts(target, err) < 0)
        return -1;
    if (directory_open(directory, target, DIRECTORY_ALONE, err) < 0)
        return unfit_target(target,
                            strcmp(err->code, "data_locked") == 0 ? "it is in use"
                                                                  : "it has no readable database",
                            err);
    if (strcmp(directory->instance, source->instance) != 0)
        return unfit_target(target, "it is another directory's", err);
    int is_backup = meta_get(directory->db, META_BACKUP, earlier->fingerprint, err);
    if (is_backup == 0)
        return unfit_target(target, "it has been served, or an older Reprise made it", err);
    int64_t then = is_backup < 0 ? -1 : meta_commits(directory->db, err);
    int64_t now = then < 0 ? -1 : meta_commits(source->db, err);
    earlier->is_ahead = then > now;
    directory_close_database(directory);
    return now < 0 ? -1 : 0;
}

/* Returns whether the earlier backup is now at `aside`, or at `draft`; or -1. */
static int exchange(const char *draft, const char *target, const char *aside, struct error *err)
{
    if (renameat2(AT_FDCWD, draft, AT_FDCWD, target, RENAME_EXCHANGE) == 0)
        return false;
    /* Network file systems cannot do both at once. */
    if ((errno != EINVAL && errno != ENOSYS) || rename(target, aside) < 0)
        return error_errno(err, "cannot replace %s", target);
    if (rename(draft, target) == 0)
        return true;
    return error_errno(err, "cannot replace %s, and the earlier backup is now %s", target, aside);
}

/* Takes the draft. */
static int replace_earlier(struct backup *backup, const char *draft, const char *target, bool keep,
                           struct error *err)
{
    scoped_free char *aside = xprintf("%s.kept-%" PRId64, target, clock_unix_ms());
    int is_aside = exchange(draft, target, aside, err);

    if (is_aside < 0) {
        file_remove_tree(draft);
        return -1;
    }
    if (keep && !is_aside && rename(draft, aside) < 0)
        return error_errno(err, "cannot rename the earlier backup, which is now %s", draft);
    if (file_sync_parent(target, err) < 0)
        return -1;
    if (keep)
        backup->kept = xstrdup(aside);
    else
        file_remove_tree(is_aside ? aside : draft);
    return 0;
}

static int take(struct backup *backup, const struct directory *source, const char *target,
                struct earlier_backup *earlier, struct damage_report *report, struct error *err)
{
    scoped_free char *draft = xprintf("%s.partial-XXXXXX", target);
    bool replaces = rmdir(target) < 0 && errno != ENOENT;

    if (replaces && errno != ENOTEMPTY && errno != EEXIST)
        return error_errno(err, "cannot make %s, which " TARGET_RULE, target);
    if (replaces && open_earlier(source, target, earlier, err) < 0)
        return -1;
    if (!mkdtemp(draft))
        return error_errno(err, "cannot make a directory beside %s", target);
    struct directory_copy copy = {draft, backup->base || !replaces ? backup->base : target};
    int status = directory_copy(source, &copy, report, err);
    backup->copied_files = copy.copied_files;
    if (status == 0 && replaces) {
        bool has_new_damage =
            report->problems && strcmp(report->fingerprint, earlier->fingerprint) != 0;
        return replace_earlier(backup, draft, target, has_new_damage || earlier->is_ahead, err);
    }
    if (status == 0 && rename(draft, target) < 0)
        status = error_errno(err, "cannot make %s, which " TARGET_RULE, target);
    if (status == 0)
        return file_sync_parent(target, err);
    file_remove_tree(draft);
    return -1;
}

/* Without a slash at its end; and if it is there, without links. */
static char *plain_path(const char *given)
{
    char *path = realpath(given, NULL);

    if (!path)
        path = xstrdup(given);
    for (size_t len = strlen(path); len > 1 && path[len - 1] == '/';)
        path[--len] = '\0';
    return path;
}

int backup_take(struct backup *backup, struct damage_report *report, struct error *err)
{
    scoped_free char *target = plain_path(backup->target);
    scoped_free char *original = plain_path(backup->directory);
    scoped_free char *base = xprintf("%s/" BLOBS_FOLDER, backup->base ? backup->base : "");
    scoped_directory struct directory source = {0};
    struct earlier_backup earlier = {0};

    if (strcmp(target, original) == 0)
        return unfit_target(target, "it is the data directory itself", err);
    if (backup->base && access(base, R_OK | X_OK) < 0)
        return error_errno(err, "cannot read %s", base);
    if (directory_open(&source, backup->directory, DIRECTORY_SHARED, err) < 0)
        return -1;
    int status = take(backup, &source, target, &earlier, report, err);
    directory_close(&earlier.directory);
    return status;
}
