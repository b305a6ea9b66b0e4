#include "server/archive/restore.h"

#include "base/file.h"
#include "base/mem.h"
#include "server/archive/directory_copy.h"

#include <errno.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

static bool has_part(const char *directory, const char *name)
{
    scoped_free char *path = xprintf("%s/%s", directory, name);
    struct stat status;

    return lstat(path, &status) == 0;
}

/* Takes the parts of an earlier try back into its draft. The database moves last, so while the
 * draft has one, whatever is missing from the draft is that try's. */
static void undo_moves(const char *draft, const char *directory)
{
    static const char *const parts[] = {BLOBS_FOLDER, SIGNING_KEY_FILE, ADMIN_KEY_FILE};

    if (!has_part(draft, "moving") || !has_part(draft, DATABASE_FILE))
        return;
    for (size_t i = 0; i < countof(parts); i++) {
        scoped_free char *from = xprintf("%s/%s", directory, parts[i]);
        scoped_free char *to = xprintf("%s/%s", draft, parts[i]);
        rename(from, to);
    }
}

static int require_new(const char *directory, struct error *err)
{
    static const char *const parts[] = {DATABASE_FILE, ADMIN_KEY_FILE, BLOBS_FOLDER};
    const char *found = directory_remains(directory);

    for (size_t i = 0; i < countof(parts) && !found; i++)
        found = has_part(directory, parts[i]) ? parts[i] : NULL;
    if (!found)
        return 0;
    return error_set(err, ERR_CONFLICT, "data_foreign",
                     "%s holds %s, and a restore overwrites nothing; move what is there away, or "
                     "choose another --data",
                     directory, found);
}

static int move_part(const char *draft, const char *directory, const char *name, struct error *err)
{
    scoped_free char *from = xprintf("%s/%s", draft, name);
    scoped_free char *to = xprintf("%s/%s", directory, name);

    if (rename(from, to) < 0 && errno != ENOENT)
        return error_errno(err, "cannot make %s", to);
    return file_sync(directory, err);
}

/* Until the database is there, a server refuses the directory. */
static int move_in(const char *draft, const char *directory, struct error *err)
{
    scoped_free char *mark = xprintf("%s/moving", draft);

    if (file_publish(mark, "", 0, err) < 0 || move_part(draft, directory, BLOBS_FOLDER, err) < 0 ||
        move_part(draft, directory, SIGNING_KEY_FILE, err) < 0 ||
        move_part(draft, directory, ADMIN_KEY_FILE, err) < 0 ||
        move_part(draft, directory, DATABASE_FILE, err) < 0)
        return -1;
    file_remove_tree(draft);
    return file_sync_parent(directory, err);
}

int restore_directory(const char *backup, const char *directory, bool despite_damage,
                      struct damage_report *report, struct error *err)
{
    /* Inside, since the directory may be a volume, or in a folder that its owner cannot write. */
    scoped_free char *draft = xprintf("%s/" RESTORE_FOLDER, directory);
    scoped_directory struct directory source = {0};
    struct directory_copy copy = {draft, .waivers.older_database = true};

    if (directory_open(&source, backup, DIRECTORY_SHARED, err) < 0 ||
        file_make_directory(directory, err) < 0)
        return -1;
    scoped_fd int lock = directory_lock(directory, err);
    if (lock < 0)
        return -1;
    undo_moves(draft, directory);
    file_remove_tree(draft);
    if (require_new(directory, err) < 0 || file_make_directory(draft, err) < 0)
        return -1;
    int status = directory_copy(&source, &copy, report, err);
    if (status == 0 && (despite_damage || !report->problems))
        return move_in(draft, directory, err) < 0 ? -1 : 1;
    file_remove_tree(draft);
    return status;
}
