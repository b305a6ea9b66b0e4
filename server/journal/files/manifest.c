#include "server/journal/files/manifest.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/map.h"
#include "base/mem.h"
#include "base/text.h"

#include <limits.h>
#include <string.h>

bool blob_digest_valid(const char *digest)
{
    return strspn(digest, "0123456789abcdef") == DIGEST_SIZE - 1 && !digest[DIGEST_SIZE - 1];
}

static const char *name_fault(const char *name, size_t len)
{
    if (len == 0)
        return "has an empty part";
    if (len <= 2 && name[0] == '.' && name[len - 1] == '.')
        return "has . or .. as a part";
    return len > NAME_MAX ? "has a part longer than 255 bytes" : NULL;
}

const char *manifest_path_fault(const char *path, size_t len)
{
    size_t start = 0;

    if (len == 0)
        return "is empty";
    if (len > MANIFEST_MAX_PATH)
        return "is longer than 1,024 bytes";
    if (path[0] == '/')
        return "is absolute";
    if (!utf8_valid(path, len))
        return "is not UTF-8";
    for (size_t i = 0; i < len; i++) {
        if ((unsigned char)path[i] < ' ' || path[i] == 0x7F)
            return "has a control character";
        if (path[i] != '/')
            continue;
        const char *fault = name_fault(path + start, i - start);
        if (fault)
            return fault;
        start = i + 1;
    }
    return name_fault(path + start, len - start);
}

void manifest_put(struct buf *out, const char *path, const struct blob *blob)
{
    json_open(out, NULL, '{');
    json_put_str(out, "path", path);
    json_put_str(out, "digest", blob->digest);
    json_put_int(out, "size", blob->size);
    json_close(out, '}');
}

struct blob manifest_blob(struct json entry)
{
    struct blob blob = {.size = json_int(json_get(entry, "size"), -1)};

    json_copy(json_get(entry, "digest"), blob.digest, sizeof(blob.digest));
    return blob;
}

static int64_t first_step(struct json entry)
{
    return json_int(json_get(entry, "step"), 1);
}

void manifest_put_visible(struct buf *out, const char *key, struct json list, int step)
{
    scoped_map struct map latest = {0};

    json_each (entry, list) {
        scoped_free char *path = json_strdup(json_get(entry, "path"));
        if (path && first_step(entry) <= step)
            map_put(&latest, path, (void *)entry.text);
    }
    json_open(out, key, '[');
    json_each (entry, list) {
        scoped_free char *path = json_strdup(json_get(entry, "path"));
        if (path && map_get(&latest, path) == entry.text)
            json_put_except(out, NULL, entry, FIELDS("step"));
    }
    json_close(out, ']');
}

static bool entry_valid(struct json entry)
{
    scoped_buf struct buf path = {0};
    struct blob blob = manifest_blob(entry);

    json_decode(json_get(entry, "path"), &path);
    return !manifest_path_fault(buf_str(&path), path.len) && blob_digest_valid(blob.digest) &&
           json_is(json_get(entry, "digest"), blob.digest) && blob.size >= 0 &&
           blob.size <= BLOB_MAX_BYTES;
}

bool manifest_inputs_valid(struct json list)
{
    int64_t step = 1;
    int count = 0;

    if (list.text && json_type(list) != JSON_ARRAY)
        return false;
    json_each (entry, list) {
        count = first_step(entry) == step ? count + 1 : 1;
        if (count > MANIFEST_MAX_FILES || first_step(entry) < step || !entry_valid(entry))
            return false;
        step = first_step(entry);
    }
    return true;
}

bool manifest_valid(struct json list)
{
    return manifest_inputs_valid(list) && json_count(list) <= MANIFEST_MAX_FILES;
}
