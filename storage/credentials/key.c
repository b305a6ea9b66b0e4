#include "storage/credentials/key.h"

#include "base/file.h"
#include "base/mem.h"
#include "storage/directory/key_file.h"

#include <string.h>

struct credential_key {
    struct buf text;
    char *unsaved_path; /* NULL once the key is durable. */
};

struct credential_key *credential_key_open(const char *directory, const char *configured,
                                           struct error *err)
{
    struct credential_key *key = xalloc(sizeof(*key));
    scoped_free char *path = xprintf("%s/" CREDENTIAL_KEY_FILE, directory);
    char fresh[DIGEST_SIZE];

    if (configured) {
        buf_puts(&key->text, configured);
    } else if (file_read(path, KEY_FILE_MAX_BYTES, &key->text, err) < 0 &&
               err->kind != ERR_NOT_FOUND) {
        credential_key_free(key);
        return NULL;
    }
    /* A file that was cut short or zeroed opens nothing, and must not become a weak key. */
    if (strlen(buf_str(&key->text)) < CREDENTIAL_KEY_SHORTEST) {
        random_hex(fresh);
        buf_truncate(&key->text, 0);
        buf_puts(&key->text, fresh);
        key->unsaved_path = xstrdup(path);
    }
    return key;
}

void credential_key_free(struct credential_key *key)
{
    if (!key)
        return;
    buf_free(&key->text);
    free(key->unsaved_path);
    free(key);
}

const char *credential_key_text(const struct credential_key *key)
{
    return key->text.data;
}

int credential_key_save(struct credential_key *key, struct error *err)
{
    if (key->unsaved_path &&
        file_publish(key->unsaved_path, key->text.data, key->text.len, err) < 0)
        return -1;
    free(key->unsaved_path);
    key->unsaved_path = NULL;
    return 0;
}
