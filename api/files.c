#include "api/files.h"

#include "base/clock.h"
#include "base/id.h"
#include "base/io/timer.h"
#include "base/json/fields.h"
#include "base/json/write.h"
#include "storage/blob_stream.h"
#include "storage/store.h"
#include "storage/tables/files.h"

#include <event2/event.h>
#include <inttypes.h>
#include <string.h>

#define MAX_UPLOADS 64 /* Of one project. */
#define MAX_PAUSE_MS ((int64_t)15 * 60 * 1000)
#define MAX_AGE_MS ((int64_t)24 * 60 * 60 * 1000)

/* A file that comes whole is an upload with one part and no id, which is on no list. */
struct upload {
    struct upload *next;
    struct api *api;
    char id[ID_SIZE];
    char *author, *project;
    int64_t size, received, created_ms;
    struct event *expiry;
    struct blob_writer *writer;
    struct blob blob;
    bool complete;           /* It stays a while, for a client that missed the last reply. */
    struct request *request; /* Whose part is being written; the upload lives until it is. */
    size_t part_size;
    bool dropped;
};

static struct upload *upload_new(struct api *api, const struct request *request, int64_t size)
{
    struct upload *upload = xalloc(sizeof(*upload));

    *upload = (struct upload){.api = api,
                              .author = xstrdup(request->caller.name),
                              .project = xstrdup(request->caller.project),
                              .size = size,
                              .created_ms = clock_monotonic_ms(),
                              .writer = blob_writer_new(api->blobs, request->caller.project)};
    return upload;
}

static void upload_drop(struct upload *upload)
{
    struct upload **link = &upload->api->uploads;

    while (*link && *link != upload)
        link = &(*link)->next;
    if (*link)
        *link = upload->next;
    upload->dropped = true;
    if (upload->request)
        return;
    if (upload->expiry)
        event_free(upload->expiry);
    blob_writer_free(upload->writer);
    free(upload->author);
    free(upload->project);
    free(upload);
}

void uploads_free(struct api *api)
{
    for (struct upload *upload = api->uploads, *next; upload; upload = next) {
        next = upload->next;
        upload_drop(upload);
    }
}

void uploads_drop_project(struct api *api, const char *project)
{
    for (struct upload *upload = api->uploads, *next; upload; upload = next) {
        next = upload->next;
        if (strcmp(upload->project, project) == 0)
            upload_drop(upload);
    }
}

static void on_expiry(evutil_socket_t fd, short what, void *arg)
{
    upload_drop(arg);
}

static void renew(struct upload *upload)
{
    int64_t left = upload->created_ms + MAX_AGE_MS - clock_monotonic_ms();

    timer_start(upload->expiry, left < MAX_PAUSE_MS ? left : MAX_PAUSE_MS);
}

static void reply(struct request *request, int status, const struct upload *upload)
{
    struct buf body = {0};

    json_open(&body, NULL, '{');
    if (*upload->id) {
        json_put_str(&body, "id", upload->id);
        json_put_int(&body, "received", upload->received);
    }
    json_put_str(&body, "digest", upload->complete ? upload->blob.digest : NULL);
    json_put_int(&body, "size", upload->size);
    json_close(&body, '}');
    request_reply_json(request, status, &body);
}

static void end_part(void *arg, const struct error *err)
{
    struct upload *upload = arg;
    /* The part can be sent again when there is room. */
    bool lost = err && !blob_writer_blocked(upload->writer);

    upload->received += err ? 0 : (int64_t)upload->part_size;
    upload->complete = !err && upload->received == upload->size;
    if (err)
        request_fail(upload->request, err);
    else
        reply(upload->request, *upload->id ? 200 : 201, upload);
    upload->request = NULL;
    if (lost || upload->dropped || !*upload->id)
        upload_drop(upload);
    else
        renew(upload);
}

static int record_file(struct db *db, void *arg, struct error *err)
{
    const struct upload *upload = arg;

    return files_add(db, upload->project, &upload->blob, upload->author, clock_unix_ms(), err);
}

static void on_finished(void *arg, const struct blob *blob, const struct error *err)
{
    struct upload *upload = arg;

    if (err) {
        end_part(upload, err);
        return;
    }
    /* Now, while the blobs are certain to be open. */
    blob_writer_free(upload->writer);
    upload->writer = NULL;
    upload->blob = *blob;
    store_write(upload->api->store, record_file, end_part, upload);
}

static void on_written(void *arg, const struct blob *blob, const struct error *err)
{
    struct upload *upload = arg;

    if (err || upload->received + (int64_t)upload->part_size < upload->size)
        end_part(upload, err);
    else
        blob_writer_finish(upload->writer, on_finished, upload);
}

static void write_part(struct upload *upload, struct request *request, struct buf *bytes)
{
    upload->request = request;
    upload->part_size = bytes->len;
    blob_write(upload->writer, bytes, on_written, upload);
}

static int refuse_form(const struct request *request, struct error *err)
{
    const char *type = request_header(request, "Content-Type");

    if (!type || !strcasestr(type, "multipart/form-data"))
        return 0;
    return error_set(err, ERR_INVALID, "form_not_supported",
                     "send the file's bytes as the whole body, not in a form: with curl, "
                     "--data-binary @FILE in place of -F");
}

int files_create(struct request *request, void *api, struct error *err)
{
    if (refuse_form(request, err) < 0)
        return -1;
    struct buf bytes = request_take_body(request);
    write_part(upload_new(api, request, (int64_t)bytes.len), request, &bytes);
    return 0;
}

static int make_room(struct api *api, const char *project, struct error *err)
{
    struct upload *oldest_complete = NULL;
    int count = 0;

    for (struct upload *upload = api->uploads; upload; upload = upload->next) {
        if (strcmp(upload->project, project) != 0)
            continue;
        count++;
        if (upload->complete)
            oldest_complete = upload;
    }
    if (count < MAX_UPLOADS)
        return 0;
    if (!oldest_complete)
        return error_set(err, ERR_RATE, "too_many_uploads",
                         "%d uploads are open; finish or delete one, or wait for one to expire",
                         MAX_UPLOADS);
    upload_drop(oldest_complete);
    return 0;
}

int uploads_create(struct request *request, void *context, struct error *err)
{
    struct api *api = context;
    struct json body;
    int64_t size = 0;

    if (request_json(request, &body, err) < 0 || fields_check(body, "", FIELDS("size"), err) < 0 ||
        field_require(body, "", "size", err) < 0)
        return -1;
    if (json_double(json_get(body, "size"), 0) > (double)BLOB_MAX_BYTES)
        return error_set(err, ERR_TOO_LARGE, "too_large", "a file may have at most 1 GiB");
    if (field_int(body, "", "size", 0, BLOB_MAX_BYTES, &size, err) < 0 ||
        make_room(api, request->caller.project, err) < 0)
        return -1;
    struct upload *upload = upload_new(api, request, size);
    id_new("upl", upload->id);
    upload->expiry = evtimer_new(api->base, on_expiry, upload);
    upload->next = api->uploads;
    api->uploads = upload;
    renew(upload);
    reply(request, 201, upload);
    return 0;
}

static struct upload *find(const struct api *api, const struct request *request, struct error *err)
{
    const char *id = query_get(&request->segments, "id");

    for (struct upload *upload = api->uploads; upload; upload = upload->next)
        if (strcmp(upload->id, id) == 0 && strcmp(upload->project, request->caller.project) == 0)
            return upload;
    error_set(err, ERR_NOT_FOUND, "not_found",
              "there is no upload %.80s; one is lost if it fails or expires, the server restarts "
              "or its project moves",
              id);
    return NULL;
}

int uploads_show(struct request *request, void *api, struct error *err)
{
    const struct upload *upload = find(api, request, err);

    if (!upload)
        return -1;
    reply(request, 200, upload);
    return 0;
}

int uploads_add(struct request *request, void *api, struct error *err)
{
    struct upload *upload = find(api, request, err);
    int offset = -1;

    if (!upload || refuse_form(request, err) < 0 ||
        query_int(&request->query, "offset", 0, BLOB_MAX_BYTES, &offset, err) < 0)
        return -1;
    if (offset < 0)
        return error_field(err, "invalid_parameter", NULL, "offset", "is required");
    if (upload->request)
        return error_set(err, ERR_CONFLICT, "wrong_offset",
                         "another part is being written; send one at a time");
    if (upload->complete || offset != upload->received)
        return error_set(err, ERR_CONFLICT, "wrong_offset",
                         "the upload has %" PRId64 " of its %" PRId64 " bytes", upload->received,
                         upload->size);
    scoped_buf struct buf bytes = request_take_body(request);
    if ((int64_t)bytes.len > upload->size - upload->received)
        return error_set(err, ERR_TOO_LARGE, "too_large",
                         "this part goes past the upload's size of %" PRId64 " bytes",
                         upload->size);
    write_part(upload, request, &bytes);
    return 0;
}

int uploads_delete(struct request *request, void *api, struct error *err)
{
    struct upload *upload = find(api, request, err);

    if (!upload)
        return -1;
    reply(request, 200, upload);
    upload_drop(upload);
    return 0;
}
