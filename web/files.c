/* The files that steps made, images, and downloads. */
#include "base/base64.h"
#include "server/archive/export.h"
#include "server/http/download.h"
#include "server/views/listing.h"
#include "storage/artifacts.h"
#include "storage/store.h"
#include "web/access.h"
#include "web/form.h"
#include "web/pages.h"
#include "web/show.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>

#define MAX_IMAGE_BYTES ((int64_t)(16 * MIB))
/* How many files one page looks into, to see whether they are images. */
#define MAX_LOOKS 100
#define BRIEF_FILES 20

/* Raster formats only: an SVG file can hold a script. NULL for anything else. */
static const char *image_type(const struct buf *start)
{
    const char *bytes = start->data;

    if (start->len < 12)
        return NULL;
    if (memcmp(bytes, "\x89PNG\r\n\x1a\n", 8) == 0)
        return "image/png";
    if (memcmp(bytes, "\xff\xd8\xff", 3) == 0)
        return "image/jpeg";
    if (memcmp(bytes, "GIF87a", 6) == 0 || memcmp(bytes, "GIF89a", 6) == 0)
        return "image/gif";
    return memcmp(bytes, "RIFF", 4) == 0 && memcmp(bytes + 8, "WEBP", 4) == 0 ? "image/webp" : NULL;
}

/* Blocks. NULL too if the file cannot be read, which downloading it reports. */
static const char *image_type_of(const struct page *page, const struct blob *blob)
{
    scoped_buf struct buf start = {0};

    if (blob->size > MAX_IMAGE_BYTES)
        return NULL;
    struct blob_source *source = blob_source_new(page->web->blobs, blob);
    int status = blob_source_read(source, &start, IGNORE_ERROR);
    blob_source_free(source);
    return status > 0 ? image_type(&start) : NULL;
}

struct file_list {
    struct page *page;
    size_t room;
};

static int write_file(void *arg, const struct artifact *file, struct error *err)
{
    struct file_list *list = arg;
    struct page *page = list->page;
    struct html *out = &page->body;

    if (!list->room--)
        return 1;
    html(out, "<div class=\"file\" id=\"{}\">", file->id);
    if (page->looks++ < MAX_LOOKS && image_type_of(page, &file->blob))
        html(out, "<img src=\"/runs/{}/artifacts/{}/image\" alt=\"{}\">", page->id, file->id,
             file->path);
    html(out, "<div><a href=\"/runs/{}/artifacts/{}\"><code>{}</code></a> <span class=\"quiet\">",
         page->id, file->id, file->path);
    show_size(out, file->blob.size);
    html(out, "</span> ");
    if (file->promotion.at) {
        html(out, "<span class=\"badge good\">promoted by {}</span>", file->promotion.author);
    } else if (page_may_review(page)) {
        html(out, "<form method=\"post\" action=\"/runs/{}/artifacts/{}/promote\">", page->id,
             file->id);
        form_token(out, page);
        html(out, "<button aria-label=\"Promote {}\">Promote</button></form>", file->path);
    }
    html(out, "</div></div>");
    return 0;
}

int write_step_files(struct page *page, const struct step *step, bool brief, struct error *err)
{
    struct json skipped = json_get(step->outcome, "skipped_outputs");
    size_t count = json_count(step->artifacts);
    struct file_list list = {page, brief ? BRIEF_FILES : count};

    if (count)
        html(&page->body, "<p class=\"caption\">Files</p>");
    if (artifacts_of_step(page->db, page->id, step, write_file, &list, err) < 0)
        return -1;
    if (brief && count > BRIEF_FILES)
        html(&page->body, "<p class=\"quiet\">And {} more.</p>", count - BRIEF_FILES);
    if (json_count(skipped) || json_type(skipped) == JSON_STRING) /* A placeholder. */
        show_value(&page->body, "Files that were not kept", skipped, SHOW_BRIEF);
    return 0;
}

/* The images that the model saw with a step: its follow-up task's, then those its code showed. */
static struct json step_image(const struct step *step, size_t index)
{
    struct json given = json_get(step->preface.message, "images");
    size_t count = json_count(given);

    return index < count ? json_at(given, index)
                         : json_at(json_get(step->outcome, "images"), index - count);
}

void write_step_images(struct page *page, const struct step *step, bool shown_by_code)
{
    size_t given = json_count(json_get(step->preface.message, "images"));
    size_t first = shown_by_code ? given : 0;
    size_t count = shown_by_code ? json_count(json_get(step->outcome, "images")) : given;

    if (count && shown_by_code)
        html(&page->body, "<p class=\"caption\">Images that the code showed</p>");
    for (size_t number = first + 1; number <= first + count; number++)
        html(&page->body,
             "<div class=\"file\"><img loading=\"lazy\" src=\"/runs/{}/steps/{}/images/{}\" "
             "alt=\"Image {} of step {}\"></div>",
             page->id, step->number, number, number, step->number);
}

void write_task_images(struct page *page)
{
    size_t count = json_count(json_get(page->first_turn, "images"));

    if (!count)
        return;
    html(&page->body, "<section class=\"card\"><h2>Images in the {}task</h2>",
         json_int(json_get(page->run, "earlier_steps"), 0) ? "first " : "");
    for (size_t number = 1; number <= count; number++)
        html(&page->body,
             "<div class=\"file\"><img loading=\"lazy\" src=\"/runs/{}/images/{}\" "
             "alt=\"Image {} of the task\"></div>",
             page->id, number, number);
    html(&page->body, "</section>");
}

/* The caller has been allowed the run in the path, so the artifact must be that run's. */
static int find_file(const struct page *page, struct artifact *file, struct error *err)
{
    const char *id = query_get(&page->request->segments, "artifact");
    char run[ID_SIZE];

    if (access_run(page->db, &page->request->caller, page->id, err) < 0)
        return -1;
    if (!artifact_id_run(id, run) || strcmp(run, page->id) != 0)
        return error_set(err, ERR_NOT_FOUND, "not_found", "the run has no artifact %.80s", id);
    return artifact_find(page->db, id, file, err);
}

int file_promote(struct page *page, struct error *err)
{
    struct artifact file = {0};

    if (find_file(page, &file, err) < 0)
        return -1;
    if (steps_measure(page->db, page->id, &page->size, err) < 0)
        return -1;
    if (page->size.steps > STEPS_PER_PAGE)
        snprintf(page->anchor, sizeof(page->anchor), "?from=%d#step-%d", file.step, file.step);
    else
        snprintf(page->anchor, sizeof(page->anchor), "#step-%d", file.step);
    return artifact_promote(page->db, &file, page->request->caller.name, err);
}

struct fetch {
    struct page *page;
    struct artifact file;
    const char *type;
    struct buf bytes;
    int step; /* To be sent as JSON, or 0. */
};

static int read_file(struct db *db, void *arg, struct error *err)
{
    struct fetch *fetch = arg;

    fetch->page->db = db;
    return find_file(fetch->page, &fetch->file, err);
}

static int read_image(struct db *db, void *arg, struct error *err)
{
    struct fetch *fetch = arg;
    int status = read_file(db, arg, err);

    if (status < 0)
        return -1;
    fetch->type = image_type_of(fetch->page, &fetch->file.blob);
    if (!fetch->type)
        return error_set(err, ERR_NOT_FOUND, "not_found", "that artifact is not a raster image");
    struct blob_source *source = blob_source_new(fetch->page->web->blobs, &fetch->file.blob);
    while ((status = blob_source_read(source, &fetch->bytes, err)) > 0)
        continue;
    blob_source_free(source);
    return status;
}

static int read_step(struct db *db, void *arg, struct error *err)
{
    struct fetch *fetch = arg;
    scoped_part struct run_part part = {0};

    fetch->page->db = db;
    int status = page_load_step(fetch->page, &part, err);
    fetch->step = part.step.number;
    return status;
}

/* An image in the journal: a step's if the path names one, and otherwise the task's. */
static int read_journal_image(struct db *db, void *arg, struct error *err)
{
    struct fetch *fetch = arg;
    struct page *page = fetch->page;
    bool of_step = query_get(&page->request->segments, "step") != NULL;
    scoped_part struct run_part part = {0};
    scoped_buf struct buf holder = {0};
    int number = 0;

    page->db = db;
    if ((of_step ? page_load_step(page, &part, err) : page_load_run(page, err)) < 0 ||
        query_int(&page->request->segments, "image", 1, INT_MAX, &number, err) < 0)
        return -1;
    size_t index = (size_t)number - 1;
    struct json image = of_step ? step_image(&part.step, index)
                                : json_at(json_get(page->first_turn, "images"), index);
    if (page_read_member(page, image, &holder, &image, err) < 0)
        return -1;
    scoped_free char *url = json_strdup(image);
    const char *comma = url ? strchr(url, ',') : NULL;
    if (comma && base64_decode(&fetch->bytes, comma + 1, strlen(comma + 1)))
        fetch->type = image_type(&fetch->bytes);
    return fetch->type
               ? 0
               : error_set(err, ERR_NOT_FOUND, "not_found", "there is no such raster image");
}

static void send_step(struct page *page, int number)
{
    download_reply(page->request, page->web->store,
                   &(struct download){NULL, "application/json", listing_read, listing_free,
                                      listing_of_step(page->id, number)});
    page_free(page);
}

static void on_fetched(void *arg, const struct error *err)
{
    struct fetch *fetch = arg;
    struct request *request = fetch->page->request;

    if (!err && (fetch->type || fetch->step)) {
        request_set_header(request, "Content-Security-Policy", "default-src 'none'; sandbox");
        request_set_header(request, "Cross-Origin-Resource-Policy", "same-origin");
    }
    if (err) {
        page_fail(fetch->page, err);
    } else if (fetch->step) {
        send_step(fetch->page, fetch->step);
    } else if (fetch->type) {
        page_free(fetch->page);
        request_reply(request, 200, fetch->type, &fetch->bytes);
    } else {
        download_blob(request, fetch->page->web->store, fetch->page->web->blobs, &fetch->file.blob,
                      fetch->file.path);
        page_free(fetch->page);
    }
    buf_free(&fetch->bytes);
    free(fetch);
}

static int fetch_with(store_job *read, struct request *request, const struct web *web)
{
    struct fetch *fetch = xnew(struct fetch, .page = page_new(web, request));

    store_read(web->store, request->caller.project, read, on_fetched, fetch);
    return 0;
}

int file_download(struct request *request, void *web, struct error *err)
{
    return fetch_with(read_file, request, web);
}

int file_image(struct request *request, void *web, struct error *err)
{
    return fetch_with(read_image, request, web);
}

int journal_image(struct request *request, void *web, struct error *err)
{
    return fetch_with(read_journal_image, request, web);
}

int step_download(struct request *request, void *web, struct error *err)
{
    return fetch_with(read_step, request, web);
}

int run_download(struct request *request, void *context, struct error *err)
{
    const struct web *web = context;
    const char *id = query_get(&request->segments, "id");
    scoped_free char *name = xprintf("%s.jsonl", id);

    download_reply(request, web->store,
                   &(struct download){name, "application/x-ndjson", export_read, export_free,
                                      export_new(web->blobs, id)});
    return 0;
}
