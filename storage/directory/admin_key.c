#include "storage/directory/admin_key.h"

#include "base/file.h"
#include "base/mem.h"
#include "storage/directory/key_file.h"
#include "storage/directory/meta.h"

#include <ctype.h>
#include <string.h>

/* Space around a key is no part of it. A blank key's digest is "". */
static void digest_of(const struct buf *text, char digest[DIGEST_SIZE])
{
    const char *start = buf_str(text), *end = start + text->len;

    while (start < end && isspace((unsigned char)*start))
        start++;
    while (start < end && isspace((unsigned char)end[-1]))
        end--;
    *digest = '\0';
    if (start < end)
        sha256_hex(start, (size_t)(end - start), digest);
}

/* Returns whether there is a file; or -1. */
static int read_digest(const char *directory, char digest[DIGEST_SIZE], struct error *err)
{
    scoped_free char *path = xprintf("%s/" ADMIN_KEY_FILE, directory);
    scoped_buf struct buf text = {0};
    int status = file_read(path, KEY_FILE_MAX_BYTES, &text, err);

    digest_of(&text, digest);
    if (status == 0 || err->kind == ERR_TOO_LARGE)
        return 1;
    return err->kind == ERR_NOT_FOUND ? 0 : -1;
}

int admin_key_check(const struct directory *directory, struct error *err)
{
    char expected[DIGEST_SIZE], found[DIGEST_SIZE];
    int recorded = meta_get(directory->db, META_ADMIN_KEY, expected, err);

    if (recorded <= 0)
        return recorded;
    int present = read_digest(directory->path, found, err);
    if (present < 0)
        return -1;
    if (strcmp(expected, found) == 0)
        return 0;
    return directory_fault(err,
                           "%s/" ADMIN_KEY_FILE " %s. Nothing was changed. Put it back, or copy it "
                           "from a backup. For a new key, run `reprise key replace admin`",
                           directory->path,
                           !present  ? "is missing"
                           : !*found ? "is empty"
                                     : "is cut short, or is not this directory's key");
}

static void generate(struct buf *line)
{
    char secret[DIGEST_SIZE];

    random_hex(secret);
    buf_printf(line, "rpk_%s\n", secret);
}

int admin_key_create(const char *directory, struct error *err)
{
    scoped_free char *path = xprintf("%s/" ADMIN_KEY_FILE, directory);
    scoped_buf struct buf line = {0};

    generate(&line);
    return file_publish(path, line.data, line.len, err);
}

int admin_key_adopt(struct db *db, const char *directory, struct error *err)
{
    char recorded[DIGEST_SIZE], found[DIGEST_SIZE];
    int present = read_digest(directory, found, IGNORE_ERROR);

    if (present == 0)
        return meta_set(db, META_ADMIN_KEY, NULL, err);
    if (meta_get(db, META_ADMIN_KEY, recorded, err) < 0)
        return -1;
    /* A server that is given its key need not be able to read the file. */
    if (present < 0 || *recorded || !*found)
        return 0;
    return file_sync(directory, err) < 0 ? -1 : meta_set(db, META_ADMIN_KEY, found, err);
}

static int record(struct db *db, void *line, struct error *err)
{
    char digest[DIGEST_SIZE];

    digest_of(line, digest);
    return meta_set(db, META_ADMIN_KEY, digest, err);
}

int admin_key_replace(struct directory *directory, struct error *err)
{
    scoped_buf struct buf line = {0};

    generate(&line);
    return key_file_replace(directory, ADMIN_KEY_FILE, &line, record, &line, err);
}
