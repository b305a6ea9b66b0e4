#include "storage/index/stems.h"

#include "base/crypto.h"
#include "base/text.h"

#include <pthread.h>
#include <sqlite3.h>

/* A stem this long is replaced by its digest. */
#define LONG_STEM 256

static sqlite3 *owner; /* Of the tokenizer. It stays open, and is not used again. */
static fts5_tokenizer porter;
static void *porter_context;

static void find_porter(void)
{
    sqlite3_stmt *stmt = NULL;
    fts5_api *api = NULL;

    if (sqlite3_open(":memory:", &owner) == SQLITE_OK &&
        sqlite3_prepare_v2(owner, "SELECT fts5(?)", -1, &stmt, NULL) == SQLITE_OK &&
        sqlite3_bind_pointer(stmt, 1, (void *)&api, "fts5_api_ptr", NULL) == SQLITE_OK)
        sqlite3_step(stmt);
    sqlite3_finalize(stmt);
    if (api)
        api->xFindTokenizer(api, "porter", &porter_context, &porter);
}

/* The stemmer drops a doubled last byte as it would a doubled letter, which may cut a character. */
static void add_whole_characters(struct buf *out, const char *stem, size_t len)
{
    for (size_t at = 0, size; at < len; at += size ?: 1) {
        uint32_t character;
        size = utf8_decode(stem + at, len - at, &character);
        if (size)
            buf_add(out, stem + at, size);
        else
            buf_printf(out, "X%02X", (unsigned char)stem[at]);
    }
}

struct list {
    struct buf *out;
    char end;
};

static int add_stem(void *arg, int flags, const char *stem, int len, int from, int to)
{
    const struct list *list = arg;
    char digest[DIGEST_SIZE];

    if (len >= LONG_STEM) {
        sha256_hex(stem, (size_t)len, digest);
        buf_puts(list->out, digest);
    } else {
        add_whole_characters(list->out, stem, (size_t)len);
    }
    buf_putc(list->out, list->end);
    return SQLITE_OK;
}

int stems_add(struct buf *out, const char *text, size_t len, char end, struct error *err)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    scoped_buf struct buf searchable = {0};
    Fts5Tokenizer *tokenizer = NULL;

    pthread_once(&once, find_porter);
    if (!porter.xCreate ||
        porter.xCreate(porter_context, (const char *[]){"unicode61"}, 1, &tokenizer) != SQLITE_OK)
        return error_set(err, ERR_INTERNAL, "storage_error",
                         "search needs a SQLite library with FTS5");
    text_add_searchable(&searchable, text, len);
    int code = porter.xTokenize(tokenizer, &(struct list){out, end}, FTS5_TOKENIZE_DOCUMENT,
                                buf_str(&searchable), (int)searchable.len, add_stem);
    porter.xDelete(tokenizer);
    return code == SQLITE_OK ? 0
                             : error_set(err, ERR_INTERNAL, "storage_error",
                                         "cannot split text into words: %s", sqlite3_errstr(code));
}
