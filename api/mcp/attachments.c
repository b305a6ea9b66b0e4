#include "api/mcp/attachments.h"

#include "base/base64.h"
#include "base/json/write.h"
#include "base/map.h"
#include "base/text.h"
#include "server/journal/files/images.h"
#include "storage/artifacts.h"
#include "storage/blobs.h"
#include "storage/index/steps.h"

#include <inttypes.h>
#include <string.h>
#include <strings.h>

#define URI_PREFIX "reprise://artifacts/"
/* In Base64. Common clients refuse a whole result that passes 1 MB. */
#define IMAGE_BYTES (700 * KIB)
#define MAX_LINKS 50
#define MAX_RESOURCE (8 * MIB)

/* NULL unless the name is that of an image which models take. */
static const char *image_type(const char *path)
{
    static const char *const types[][2] = {{".png", "image/png"},
                                           {".jpg", "image/jpeg"},
                                           {".jpeg", "image/jpeg"},
                                           {".gif", "image/gif"},
                                           {".webp", "image/webp"}};
    const char *ending = strrchr(path, '.');

    for (size_t i = 0; ending && i < countof(types); i++)
        if (strcasecmp(ending, types[i][0]) == 0)
            return types[i][1];
    return NULL;
}

/* By the bytes, since a model's API refuses a whole conversation for an image of another type. */
static const char *sniffed_type(const struct buf *bytes)
{
    if (bytes->len < strlen("RIFF....WEBP"))
        return NULL;
    return memcmp(bytes->data, "\x89PNG", 4) == 0        ? "image/png"
           : memcmp(bytes->data, "\xFF\xD8\xFF", 3) == 0 ? "image/jpeg"
           : memcmp(bytes->data, "GIF8", 4) == 0         ? "image/gif"
           : memcmp(bytes->data + 8, "WEBP", 4) == 0     ? "image/webp"
                                                         : NULL;
}

static int read_blob(const struct blobs *blobs, const struct blob *blob, struct buf *bytes,
                     struct error *err)
{
    struct blob_source *source = blob_source_new(blobs, blob);
    int more = 1;

    while (more > 0)
        more = blob_source_read(source, bytes, err);
    blob_source_free(source);
    return more;
}

void mcp_attachments_free(struct mcp_attachments *set)
{
    buf_free(&set->content);
    buf_free(&set->notes);
}

static struct buf *open_block(struct mcp_attachments *set, const char *type)
{
    if (!set->content.len)
        json_open(&set->content, NULL, '[');
    json_open(&set->content, NULL, '{');
    json_put_str(&set->content, "type", type);
    return &set->content;
}

static void add_image(struct mcp_attachments *set, const char *type, const char *base64)
{
    if (set->image_bytes + strlen(base64) > IMAGE_BYTES) {
        set->images_left_out++;
        return;
    }
    set->image_bytes += strlen(base64);
    struct buf *out = open_block(set, "image");
    json_put_str(out, "mimeType", type);
    json_put_str(out, "data", base64);
    json_close(out, '}');
}

void mcp_attach_images(struct mcp_attachments *set, struct json urls)
{
    json_each (image, urls) {
        scoped_free char *url = image_is_valid(image) ? json_strdup(image) : NULL;
        char *mark = url ? strstr(url, ";base64,") : NULL;
        if (!mark)
            continue;
        *mark = '\0';
        add_image(set, url + strlen("data:"), mark + strlen(";base64,"));
    }
}

static int show_file(struct mcp_attachments *set, const struct blob *blob, struct error *err)
{
    scoped_buf struct buf bytes = {0}, encoded = {0};

    if (set->image_bytes + (size_t)blob->size > IMAGE_BYTES) {
        set->images_left_out++;
        return 0;
    }
    if (read_blob(set->blobs, blob, &bytes, err) < 0)
        return -1;
    const char *type = sniffed_type(&bytes);
    base64_encode(&encoded, buf_str(&bytes), bytes.len);
    if (type)
        add_image(set, type, buf_str(&encoded));
    return 0;
}

struct gathering {
    struct mcp_attachments *set;
    struct map paths;
};

static int add_file(void *arg, const struct artifact *artifact, struct error *err)
{
    struct gathering *gathering = arg;
    struct mcp_attachments *set = gathering->set;
    const char *type = image_type(artifact->path);

    if (map_count_up(&gathering->paths, artifact->path) > 1)
        return 0;
    if (++set->files > MAX_LINKS)
        return 1;
    scoped_free char *uri = xprintf(URI_PREFIX "%s", artifact->id);
    struct buf *out = open_block(set, "resource_link");
    json_put_str(out, "uri", uri);
    json_put_str(out, "name", artifact->path);
    json_put_int(out, "size", artifact->blob.size);
    if (type)
        json_put_str(out, "mimeType", type);
    json_close(out, '}');
    buf_printf(&set->notes, "Saved /outputs/%s (%" PRId64 " bytes): %s/artifacts/%s\n",
               artifact->path, artifact->blob.size, set->url, artifact->id);
    return type ? show_file(set, &artifact->blob, err) : 0;
}

int mcp_attach_files(struct mcp_attachments *set, struct db *db, const char *run, int first,
                     int last, struct error *err)
{
    struct gathering gathering = {set};
    int status = 0;

    for (int number = last; number >= first && status == 0; number--) {
        scoped_part struct run_part part = {0};
        status = steps_read(db, run, number, &part, err) < 0
                     ? -1
                     : artifacts_of_step(db, run, &part.step, add_file, &gathering, err);
    }
    map_free(&gathering.paths);
    return status < 0 ? -1 : 0;
}

void mcp_attachments_end(struct mcp_attachments *set)
{
    if (!set->content.len)
        json_open(&set->content, NULL, '[');
    json_close(&set->content, ']');
    if (set->files > MAX_LINKS)
        buf_printf(&set->notes, "More files were saved: %s\n", set->url);
    if (set->images_left_out)
        buf_printf(
            &set->notes,
            "Images left out, since a result holds about 500 KB of them: %d. They are at %s\n",
            set->images_left_out, set->url);
}

int mcp_put_resource(struct db *db, const struct blobs *blobs, const char *project, const char *uri,
                     struct buf *out, struct error *err)
{
    scoped_buf struct buf bytes = {0}, encoded = {0};
    struct artifact artifact;

    if (strncmp(uri, URI_PREFIX, strlen(URI_PREFIX)) != 0)
        return error_set(err, ERR_NOT_FOUND, "not_found", "there is no resource \"%.200s\"", uri);
    const char *id = uri + strlen(URI_PREFIX);
    if (artifact_check_project(db, project, id, err) < 0 ||
        artifact_find(db, id, &artifact, err) < 0)
        return -1;
    if (artifact.blob.size > (int64_t)MAX_RESOURCE)
        return error_set(err, ERR_TOO_LARGE, "too_large",
                         "the file is larger than %zu MiB; get it from /v1/artifacts/%s/content",
                         MAX_RESOURCE / MIB, artifact.id);
    if (read_blob(blobs, &artifact.blob, &bytes, err) < 0)
        return -1;
    bool is_text = strlen(buf_str(&bytes)) == bytes.len && utf8_valid(buf_str(&bytes), bytes.len);
    if (!is_text)
        base64_encode(&encoded, bytes.data, bytes.len);
    json_open(out, "contents", '[');
    json_open(out, NULL, '{');
    json_put_str(out, "uri", uri);
    json_put_str(out, "mimeType",
                 is_text ? "text/plain" : sniffed_type(&bytes) ?: "application/octet-stream");
    json_put_buf(out, is_text ? "text" : "blob", is_text ? &bytes : &encoded);
    json_close(out, '}');
    json_close(out, ']');
    return 0;
}
