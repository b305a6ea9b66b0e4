#include "storage/index/labels.h"

#include "base/json/write.h"
#include "base/mem.h"
#include "storage/db.h"

static char *as_text(struct json value)
{
    return json_type(value) == JSON_STRING ? json_strdup(value) : xmemdup(value.text, value.len);
}

int labels_add(struct db *db, const char *project, int64_t at, const char *run,
               struct json metadata, struct error *err)
{
    if (json_type(metadata) != JSON_OBJECT)
        return 0;
    json_each_member (key, value, metadata) {
        enum json_type type = json_type(value);
        if (type != JSON_STRING && type != JSON_NUMBER && type != JSON_BOOL)
            continue;
        scoped_free char *name = json_strdup(key);
        scoped_free char *text = as_text(value);
        if (db_run(db, err, "INSERT INTO run_labels VALUES (?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
                   "sssis", project, name, text, at, run) < 0)
            return -1;
    }
    return 0;
}

void labels_put_wanted(struct buf *out, struct json metadata)
{
    if (!json_count(metadata))
        return;
    json_open(out, NULL, '{');
    json_each_member (key, value, metadata) {
        scoped_free char *name = json_strdup(key);
        scoped_free char *text = as_text(value);
        json_put_str(out, name, text);
    }
    json_close(out, '}');
}
