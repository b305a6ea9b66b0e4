/* Frames about files, as a hostile worker might send them. */
#include "base/json/write.h"
#include "base/mem.h"
#include "server/journal/files/manifest.h"
#include "server/runner/files/output_files.h"
#include "storage/blobs.h"
#include "storage/space/reserve.h"
#include "tests/unit/check.h"

#include <event2/event.h>
#include <ftw.h>

#define ROOM 40

static struct blobs *blobs;
static int waits;

static void on_stored(void *arg, const struct error *err)
{
    CHECK(!err);
    waits--;
}

static int take(struct output_files *output_files, const char *header, const char *body, size_t len)
{
    int status = output_files_take(output_files, (struct json){header, strlen(header)}, body, len);

    waits += status > 0;
    offload_drain(blobs_pool(blobs));
    CHECK(waits == 0);
    return status < 0 ? -1 : 0;
}

static int file(struct output_files *output_files, const char *path, int size)
{
    scoped_free char *header = xprintf("{\"type\":\"file\",\"size\":%d}", size);

    return take(output_files, header, path, strlen(path));
}

static int piece(struct output_files *output_files, const char *bytes)
{
    return take(output_files, "{\"type\":\"piece\"}", bytes, strlen(bytes));
}

static int abandon(struct output_files *output_files)
{
    return take(output_files, "{\"type\":\"skipped\",\"reason\":\"unreadable\"}", "a", 1);
}

static void test_the_server_decides(const struct record *record)
{
    struct output_files *output_files =
        output_files_new(blobs, NULL, record, ROOM, on_stored, NULL);
    scoped_buf struct buf out = {0};

    CHECK(file(output_files, "../up", 1) == 0 && piece(output_files, "x") == 0);
    CHECK(file(output_files, "a", 5) == 0 && piece(output_files, "x") == 0 &&
          abandon(output_files) == 0);
    CHECK(file(output_files, "b", 3) == 0 && piece(output_files, "a") == 0);
    CHECK(output_files_finish(output_files, &out) < 0 && file(output_files, "c", 1) < 0 &&
          piece(output_files, "bcd") < 0);
    CHECK(piece(output_files, "bc") == 0 && output_files_finish(output_files, &out) == 0);
    CHECK_STR(out.data,
              "{\"artifacts\":[{\"path\":\"b\",\"digest\":\"ba7816bf8f01cfea414140de5dae2223b00361a"
              "396177a9cb410ff61f20015ad\",\"size\":3}],\"skipped_outputs\":[{\"path\":\"../up\","
              "\"reason\":\"bad_name\"},{\"path\":\"a\",\"reason\":\"unreadable\"}]}");
    output_files_free(output_files);
}

static int random_file(struct output_files *output_files, uint64_t *seed)
{
    char path[8] = "", bytes[24] = "";
    uint32_t size = draw(seed, sizeof(bytes) - 1);

    for (uint32_t i = 0, len = draw(seed, sizeof(path)); i < len; i++)
        path[i] = "abab../\n\xFF"[draw(seed, 9)];
    memset(bytes, 'x', draw(seed, 8) ? size : size + 1);
    if (file(output_files, path, (int)size) < 0)
        return -1;
    if (draw(seed, 8) == 0)
        return abandon(output_files);
    return *bytes ? piece(output_files, bytes) : 0;
}

/* Returns how many artifacts came of it. */
static size_t check_random_step(const struct record *record, uint64_t *seed)
{
    struct output_files *output_files =
        output_files_new(blobs, NULL, record, ROOM, on_stored, NULL);
    scoped_buf struct buf out = {0};
    int64_t total = 0;
    int status = 0;

    for (int i = 0; i < 8 && status == 0; i++)
        status = random_file(output_files, seed);
    if (status == 0)
        CHECK(output_files_finish(output_files, &out) == 0);
    struct json artifacts = json_get(json_of(&out), "artifacts");
    CHECK(manifest_valid(artifacts));
    json_each (entry, artifacts) {
        scoped_free char *path = json_strdup(json_get(entry, "path"));
        scoped_free char *framed = xprintf("/%s/", path);
        CHECK(!strstr(framed, "/../") && !strstr(framed, "/./") && !strstr(framed, "//"));
        CHECK(!strchr(path, '\n'));
        total += manifest_blob(entry).size;
    }
    CHECK(total <= ROOM);
    output_files_free(output_files);
    return json_count(artifacts);
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place)
{
    return remove(path);
}

int main(void)
{
    char directory[] = "/tmp/reprise-output_files-XXXXXX";
    struct event_base *base = event_base_new();
    scoped_record struct record *record = record_new("run");
    uint64_t seed = 4;
    size_t kept = 0;
    struct error err;

    CHECK(mkdtemp(directory));
    struct reserve *reserve = reserve_new(directory);
    blobs = blobs_open(base, directory, reserve, NULL, &err);
    CHECK(blobs);
    test_the_server_decides(record);
    for (int i = 0; i < 150; i++)
        kept += check_random_step(record, &seed);
    CHECK(kept > 20);
    blobs_close(blobs);
    reserve_free(reserve);
    event_base_free(base);
    CHECK(nftw(directory, remove_entry, 4, FTW_DEPTH | FTW_PHYS) == 0);
    return 0;
}
