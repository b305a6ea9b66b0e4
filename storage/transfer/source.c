#include "storage/transfer/source.h"

#include "base/file.h"
#include "base/mem.h"
#include "storage/directory/snapshot.h"
#include "storage/drivers/sqlite/connection.h"
#include "storage/index/steps.h"
#include "storage/schema.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>

static int digest_file(struct sha256 *hash, const char *directory, const char *name,
                       struct error *err)
{
    scoped_free char *path = xprintf("%s/%s", directory, name);
    scoped_fd int fd = open(path, O_RDONLY | O_CLOEXEC);
    scoped_buf struct buf part = {0};

    if (fd < 0)
        return errno == ENOENT ? 0 : error_errno(err, "cannot read %s", path);
    do {
        if (file_read_part(fd, path, MIB, &part, err) < 0)
            return -1;
        sha256_add(hash, buf_str(&part), part.len);
    } while (part.len);
    return 0;
}

static int take_fingerprint(const char *path, char fingerprint[DIGEST_SIZE], struct error *err)
{
    struct sha256 *hash = sha256_new();
    int version = schema_version();

    sha256_add(hash, &version, sizeof(version));
    int status = digest_file(hash, path, DATABASE_FILE, err) < 0
                     ? -1
                     : digest_file(hash, path, DATABASE_LOG, err);
    sha256_end(hash, fingerprint);
    sha256_free(hash);
    return status;
}

int source_open(struct directory *source, const char *path, struct identity_waivers waivers,
                char fingerprint[DIGEST_SIZE], struct error *err)
{
    scoped_free char *journal = xprintf("%s/" DATABASE_FILE "-journal", path);
    struct stat status;

    /* Opening the directory would roll that back. */
    if (stat(journal, &status) == 0 && status.st_size > 0)
        return directory_fault(err,
                               "%s shows that a write was cut off. Start a server on the directory "
                               "with --paused, and stop it again",
                               journal);
    if (directory_open(source, path, DIRECTORY_ALONE, err) < 0) {
        if (err->kind == ERR_CONFLICT && strcmp(err->code, "data_locked") == 0)
            error_set(err, err->kind, err->code, "a server is using %s; stop it first", path);
        return -1;
    }
    return identity_check(source, waivers, err) < 0 ? -1 : take_fingerprint(path, fingerprint, err);
}

int source_is_behind(const struct directory *source, struct error *err)
{
    int is_indexed = snapshot_is_indexed(source->db, err);

    return is_indexed < 0 ? -1 : !is_indexed;
}

int source_upgrade(struct directory *source, const char *scratch, struct error *err)
{
    struct db *copy = db_open_scratch_copy(source->db, scratch, err);

    if (!copy)
        return -1;
    directory_close_database(source);
    source->db = copy;
    return schema_migrate(copy, err) < 0 ? -1 : steps_build_index(copy, err);
}
