#include "base/mem.h"
#include "base/text.h"
#include "tests/unit/check.h"
#include "web/html.h"

#include <event2/http.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK_HTML(want, ...)                  \
    do {                                       \
        struct html out = {0};                 \
        html(&out, __VA_ARGS__);               \
        CHECK_STR(buf_str(&out.markup), want); \
        html_free(&out);                       \
    } while (0)

static void test_places(void)
{
    CHECK_HTML("<p>&lt;b&gt; &amp; 7 0.50</p>", "<p>{} {} {}</p>", "<b> &", 7, 0.5);
    CHECK_HTML("a<mark>U+202E</mark>b<mark>U+0000</mark>", "{}",
               JSON_LITERAL("\"a\\u202eb\\u0000\""));
    CHECK_HTML("[&quot;a&quot;]", "{}{}", JSON_LITERAL("[\"a\"]"), JSON_LITERAL("null"));
    CHECK_HTML("a\nb<mark>U+000D</mark>c\xef\xbf\xbd", "{}", "a\r\nb\rc\xff");
    CHECK_HTML("<a href=\"/runs/%2F%22%20?x=%26\">", "<a href=\"/runs/{}?x={}\">", "/\" ", "&");
    CHECK_HTML("<i title=\"&#39;\\u{200b}\">", "<i title=\"{}\">", "'\u200b");
    CHECK_HTML("<title>\\u{200b}</title>", "<title>{}</title>", "\u200b");
    CHECK_HTML("<textarea>\n\n\u200b&lt;</textarea>", "<textarea>{}</textarea>", "\n\u200b<");
    CHECK_HTML("<details open>{}", "<details{}{}>{}", MARKUP_IF(true, " open"),
               MARKUP_IF(false, " hidden"), "{}");
}

static void test_fields_are_noticed(void)
{
    struct html out = {0};

    html(&out, "<input type=\"hidden\" value=\"{}\"><button>{}</button>", "", "<textarea>");
    CHECK(!out.has_field);
    html(&out, "<input name=\"a\">");
    CHECK(out.has_field);
    html_free(&out);
}

static void test_misuse_aborts(void)
{
    static const char *const templates[] = {
        "<a {}>",
        "<{}>",
        "<a href=\"{}\">",
        "<a href=\"/{}\">",
        "<a title='{}'>",
        "<a onclick=\"{}\">",
        "<a style=\"{}\">",
        "<script>{}</script>",
        "<a title=\"{}",
        "<textarea>{}",
        "{}{}",
        "none",
    };

    for (size_t i = 0; i < countof(templates); i++) {
        int status = 0;
        pid_t child = fork();
        if (child == 0) {
            close(STDERR_FILENO);
            html_write(&(struct html){0}, templates[i],
                       (struct html_value[]){html_of_string("x"), {.type = HTML_END}});
            _exit(0);
        }
        CHECK(waitpid(child, &status, 0) == child);
        CHECK(WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT);
    }
}

static bool starts(const char *text, const char *lead)
{
    return strncmp(text, lead, strlen(lead)) == 0;
}

/* Undoes the escapes, and requires that nothing else could be taken for markup. */
static void read_back(struct buf *out, const char *at, size_t len)
{
    static const char *const entities[] = {"&&amp;", "<&lt;", ">&gt;", "\"&quot;", "'&#39;"};

    for (const char *end = at + len; at < end;) {
        size_t i = 0;
        while (i < countof(entities) && !starts(at, entities[i] + 1))
            i++;
        if (i < countof(entities)) {
            buf_putc(out, entities[i][0]);
            at += strlen(entities[i] + 1);
        } else if (starts(at, "<mark>U+")) {
            char *after = NULL;
            utf8_encode(out, (uint32_t)strtoul(at + 8, &after, 16));
            CHECK(starts(after, "</mark>"));
            at = after + 7;
        } else {
            CHECK(!strchr("&<>\"'", *at));
            buf_putc(out, *at++);
        }
    }
}

static void check_round_trip(const char *template, const struct buf *text)
{
    const size_t before = strcspn(template, "{"), after = strlen(template) - before - 2;
    scoped_buf struct buf back = {0};
    struct html out = {0};

    html_write(&out, template, (struct html_value[]){html_of_buf(text), {.type = HTML_END}});
    buf_truncate(&out.markup, out.markup.len - after);
    buf_drop(&out.markup, before + (strstr(template, "textarea") != NULL));
    read_back(&back, buf_str(&out.markup), out.markup.len);
    if (strstr(template, "href")) {
        scoped_free char *decoded = evhttp_uridecode(buf_str(&back), 0, NULL);
        CHECK(!strpbrk(buf_str(&back), "/?#&=:\\ \n"));
        CHECK_STR(decoded, buf_str(text));
    } else {
        CHECK_STR(buf_str(&back), buf_str(text));
    }
    html_free(&out);
}

static void test_any_text_stays_text(void)
{
    static const char *const pieces[] = {
        "<",      ">",           "\"",          "'",
        "&",      "&amp;",       "</textarea>", "<mark>U+0041</mark>",
        "{}",     "%2F",         "/",           " ",
        "\n",     "\t",          "\x1b",        "\u200b",
        "\u200f", "\U000e0041",  "é",           "😀",
        "a",      "javascript:", "\\",
    };
    static const char *const templates[] = {"<p>{}</p>", "<input value=\"{}\">",
                                            "<textarea>{}</textarea>", "<a href=\"/runs/{}\">"};
    uint64_t seed = 5;

    for (int round = 0; round < 2000; round++) {
        scoped_buf struct buf text = {0};
        for (uint32_t count = draw(&seed, 12); count; count--)
            buf_puts(&text, pieces[draw(&seed, countof(pieces))]);
        for (size_t i = 0; i < countof(templates); i++)
            check_round_trip(templates[i], &text);
    }
}

static void test_any_bytes_give_visible_utf8(void)
{
    uint64_t seed = 6;

    for (int round = 0; round < 2000; round++) {
        struct html out = {0};
        char bytes[16];
        uint32_t character;
        for (size_t i = 0; i < sizeof(bytes); i++)
            bytes[i] = (char)draw(&seed, 256);
        html(&out, "<p title=\"{}\">{}</p>", html_bytes(bytes, sizeof(bytes)),
             html_bytes(bytes, sizeof(bytes)));
        for (size_t at = 0, size; at < out.markup.len; at += size) {
            size = utf8_decode(out.markup.data + at, out.markup.len - at, &character);
            CHECK(size && !text_is_invisible(character));
        }
        html_free(&out);
    }
}

int main(void)
{
    test_places();
    test_fields_are_noticed();
    test_misuse_aborts();
    test_any_text_stays_text();
    test_any_bytes_give_visible_utf8();
    return 0;
}
