#include "server/request/inputs.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/text.h"
#include "storage/artifacts.h"
#include "storage/tables/files.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

struct resolution {
    struct db *db;
    const struct catalog *catalog;
    char field[32]; /* Of the entry at hand. */
    int count, folder_count;
    struct map files, folders; /* Sets of paths. */
    struct buf inputs, corpora;
};

static int too_many(struct error *err)
{
    error_field(err, "too_large", "", "inputs",
                "a run may have at most %d input files, in as many folders", MANIFEST_MAX_FILES);
    err->kind = ERR_TOO_LARGE;
    return -1;
}

static int clash(const struct resolution *state, const char *path, struct error *err)
{
    return error_field(err, "invalid_field", state->field, "path",
                       "%s would be both a file and a folder", path);
}

static int claim_path(struct resolution *state, const char *path, struct error *err)
{
    scoped_free char *folder = xstrdup(path);

    if (map_get(&state->files, path))
        return error_field(err, "invalid_field", state->field, "path", "%s is given twice", path);
    map_put(&state->files, path, state);
    if (map_get(&state->folders, path))
        return clash(state, path, err);
    for (char *slash; (slash = strrchr(folder, '/'));) {
        *slash = '\0';
        if (map_get(&state->files, folder))
            return clash(state, folder, err);
        if (map_get(&state->folders, folder))
            break;
        map_put(&state->folders, folder, state);
        if (++state->folder_count > MANIFEST_MAX_FILES)
            return too_many(err);
    }
    return 0;
}

static int add_file(struct resolution *state, const struct buf *given, const struct blob *blob,
                    struct error *err)
{
    scoped_buf struct buf composed = {0};
    const struct buf *path = given;

    /* macOS gives an accent as a character of its own, and no model types a name so. */
    if (given->len <= 3 * MANIFEST_MAX_PATH && utf8_valid(buf_str(given), given->len)) {
        buf_add(&composed, buf_str(given), given->len);
        text_compose(&composed);
        path = &composed;
    }
    const char *fault = manifest_path_fault(buf_str(path), path->len);

    if (fault)
        return error_field(err, "invalid_field", state->field, "path", "%s", fault);
    if (++state->count > MANIFEST_MAX_FILES)
        return too_many(err);
    if (claim_path(state, path->data, err) < 0)
        return -1;
    manifest_put(&state->inputs, path->data, blob);
    return 0;
}

static int add_corpus(struct resolution *state, const char *name, struct json given,
                      struct error *err)
{
    struct json corpus = json_get(state->catalog->corpora, name);
    struct json files = json_get(corpus, "files");
    scoped_buf struct buf path = {0};

    if (!corpus.text)
        return error_field(err, "unknown_corpus", state->field, "corpus",
                           "the configuration has no corpus called %.80s", name);
    json_decode(given, &path);
    if (path.len <= 3 * MANIFEST_MAX_PATH)
        text_compose(&path);
    json_open(&state->corpora, NULL, '{');
    json_put_str(&state->corpora, "name", name);
    json_put_buf(&state->corpora, "path", &path);
    json_put(&state->corpora, "version", json_get(corpus, "version"));
    json_close(&state->corpora, '}');
    buf_putc(&path, '/');
    size_t folder_len = path.len;
    json_each (entry, files) {
        struct blob blob = manifest_blob(entry);
        buf_truncate(&path, folder_len);
        json_decode(json_get(entry, "path"), &path);
        if (add_file(state, &path, &blob, err) < 0)
            return -1;
    }
    return 0;
}

static int blame(const struct resolution *state, const char *key, const char *code,
                 struct error *err)
{
    struct error cause = *err;

    if (cause.kind != ERR_NOT_FOUND)
        return -1;
    return error_field(err, code, state->field, key, "%s", cause.message);
}

static int find_promoted(const struct resolution *state, const char *id, struct blob *blob,
                         struct error *err)
{
    struct promotion promotion = {0};
    struct artifact artifact;
    char run[ID_SIZE];

    if (artifact_check_project(state->db, state->catalog->project, id, err) < 0)
        return blame(state, "artifact", "unknown_artifact", err);
    if (artifact_id_run(id, run) && promotions_get(state->db, run, id, &promotion, err) < 0)
        return -1;
    *blob = promotion.blob;
    if (promotion.at)
        return 0;
    if (artifact_find(state->db, id, &artifact, err) < 0)
        return blame(state, "artifact", "unknown_artifact", err);
    return error_field(err, "artifact_not_promoted", state->field, "artifact",
                       "%s is pending; promote it first", id);
}

static int add_entry(struct resolution *state, struct json entry, struct error *err)
{
    struct json given = {0}, file = {0}, artifact = {0}, corpus = {0};
    scoped_buf struct buf path = {0};
    struct blob blob;

    if (fields_check(entry, state->field, FIELDS("path", "file", "artifact", "corpus"), err) < 0 ||
        field_get(entry, state->field, "path", JSON_STRING, &given, err) < 0 ||
        field_get(entry, state->field, "file", JSON_STRING, &file, err) < 0 ||
        field_get(entry, state->field, "artifact", JSON_STRING, &artifact, err) < 0 ||
        field_get(entry, state->field, "corpus", JSON_STRING, &corpus, err) < 0)
        return -1;
    if (json_present(file) + json_present(artifact) + json_present(corpus) != 1)
        return error_field(err, "invalid_field", "", state->field,
                           "needs exactly one of file, artifact and corpus");
    scoped_free char *name = json_strdup(file.text ? file : artifact.text ? artifact : corpus);
    if (corpus.text)
        return add_corpus(state, name, given.text ? given : corpus, err);
    if (field_require(entry, state->field, "path", err) < 0 ||
        (artifact.text && find_promoted(state, name, &blob, err) < 0))
        return -1;
    if (file.text && files_get(state->db, state->catalog->project, name, &blob, err) < 0)
        return blame(state, "file", "unknown_file", err);
    json_decode(given, &path);
    return add_file(state, &path, &blob, err);
}

static int add_entries(struct resolution *state, struct json request, struct error *err)
{
    int index = 0;

    if (json_count(request) > MANIFEST_MAX_FILES)
        return too_many(err);
    json_each (entry, request) {
        snprintf(state->field, sizeof(state->field), "inputs[%d]", index++);
        if (add_entry(state, entry, err) < 0)
            return -1;
    }
    return 0;
}

int inputs_resolve(struct db *db, const struct catalog *catalog, struct json request,
                   struct buf *out, struct error *err)
{
    struct resolution state = {.db = db, .catalog = catalog};

    json_open(&state.inputs, NULL, '[');
    json_open(&state.corpora, NULL, '[');
    int status = add_entries(&state, request, err);
    json_close(&state.inputs, ']');
    json_close(&state.corpora, ']');
    json_open(out, NULL, '{');
    json_put(out, "inputs", json_of(&state.inputs));
    json_put(out, "corpora", json_of(&state.corpora));
    json_close(out, '}');
    map_free(&state.files);
    map_free(&state.folders);
    buf_free(&state.inputs);
    buf_free(&state.corpora);
    return status;
}

/* An entry that is replaced at its own step was never seen. */
static void put_extended(struct buf *out, const char *key, struct json earlier, struct json added,
                         int step)
{
    struct json old = json_get(earlier, key), new = json_get(added, key);
    scoped_map struct map paths = {0};

    json_each (entry, new) {
        scoped_free char *path = json_strdup(json_get(entry, "path"));
        map_put(&paths, path, out);
    }
    json_open(out, key, '[');
    json_each (entry, old) {
        scoped_free char *path = json_strdup(json_get(entry, "path"));
        if (!path || !map_get(&paths, path) || json_int(json_get(entry, "step"), 1) < step)
            json_put(out, NULL, entry);
    }
    json_each (entry, new) {
        json_open(out, NULL, '{');
        json_splice(out, entry);
        json_put_int(out, "step", step);
        json_close(out, '}');
    }
    json_close(out, ']');
}

static int check_together(struct json inputs, int step, struct error *err)
{
    struct resolution state = {.field = "inputs"};
    scoped_buf struct buf visible = {0};
    int status = 0;

    manifest_put_visible(&visible, NULL, inputs, step);
    json_each (entry, json_of(&visible)) {
        scoped_free char *path = json_strdup(json_get(entry, "path"));
        status = ++state.count > MANIFEST_MAX_FILES ? too_many(err) : claim_path(&state, path, err);
        if (status < 0)
            break;
    }
    map_free(&state.files);
    map_free(&state.folders);
    return status;
}

int inputs_extend(struct db *db, const struct catalog *catalog, struct json request,
                  struct json earlier, int step, struct buf *all, struct buf *added,
                  struct error *err)
{
    if (inputs_resolve(db, catalog, request, added, err) < 0)
        return -1;
    json_open(all, NULL, '{');
    put_extended(all, "inputs", earlier, json_of(added), step);
    put_extended(all, "corpora", earlier, json_of(added), step);
    json_close(all, '}');
    return json_at(request, 0).text ? check_together(json_get(json_of(all), "inputs"), step, err)
                                    : 0;
}

void inputs_put_visible(struct buf *out, struct json files, int step)
{
    json_open(out, NULL, '{');
    manifest_put_visible(out, "inputs", json_get(files, "inputs"), step);
    manifest_put_visible(out, "corpora", json_get(files, "corpora"), step);
    json_close(out, '}');
}

/* A sandbox keeps its files in memory, in whole pages. */
static int64_t room_for(struct json entry)
{
    int64_t page = sysconf(_SC_PAGESIZE);

    return (manifest_blob(entry).size + page - 1) / page * page;
}

/* The most that any step sees. */
static int64_t room_for_all(struct json files)
{
    __attribute__((cleanup(map_free_with_values))) struct map rooms = {0};
    int64_t step = 1, bytes = 0, most = 0;

    json_each (entry, files) {
        scoped_free char *path = json_strdup(json_get(entry, "path"));
        int64_t *room = map_get(&rooms, path), first = json_int(json_get(entry, "step"), 1);
        if (!room)
            map_put(&rooms, path, room = xalloc(sizeof(*room)));
        if (first != step)
            most = MAX(most, bytes);
        step = first;
        bytes += room_for(entry) - *room;
        *room = room_for(entry);
    }
    return MAX(most, bytes);
}

int inputs_check_fit(struct json files, struct json agent, struct error *err)
{
    static const char *const limits[] = {"workspace_mb", "memory_mb"};
    int64_t mb = (int64_t)MIB, needed = (room_for_all(files) + mb - 1) / mb;

    for (size_t i = 0; needed && i < countof(limits); i++) {
        int64_t allowed = json_int(json_get(json_get(agent, "policy"), limits[i]), 0);
        if (needed <= allowed)
            continue;
        error_field(err, "too_large", "", "inputs",
                    "take %" PRId64 " MiB in the sandbox, and the policy's %s is %" PRId64, needed,
                    limits[i], allowed);
        err->kind = ERR_TOO_LARGE;
        return -1;
    }
    return 0;
}
