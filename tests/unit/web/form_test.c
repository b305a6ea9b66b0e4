#include "base/mem.h"
#include "tests/unit/check.h"
#include "web/form.h"

#include <event2/http.h>

static int parse(struct page *page, const char *text)
{
    struct error err;

    query_free(&page->typed);
    return form_parse(&page->typed, text, strlen(text), &err);
}

static void test_examples(void)
{
    struct page page = {0};

    CHECK(parse(&page, "a=x+y%2B%0D%0Az&&b&t=1&t=2") == 0);
    CHECK_STR(form_value(&page, "a"), "x y+\nz");
    CHECK(form_blank(&page, "b") && form_blank(&page, "c"));
    CHECK(form_has(&page, "t", "2") && !form_has(&page, "t", "3"));
    CHECK(parse(&page, "a=%00") < 0);
    CHECK(parse(&page, "a=%ff") < 0);
    query_free(&page.typed);
}

static void test_what_a_browser_sends_comes_back(void)
{
    static const char *const pieces[] = {"&", "=", "+", " ", "%", "%41", "\n", "é", "😀", "a", "\t"};
    struct page page = {0};
    uint64_t seed = 7;

    for (int round = 0; round < 2000; round++) {
        scoped_buf struct buf typed = {0};
        scoped_buf struct buf sent = {0};
        for (uint32_t count = draw(&seed, 10); count; count--) {
            const char *piece = pieces[draw(&seed, countof(pieces))];
            buf_puts(&typed, piece);
            buf_puts(&sent, *piece == '\n' ? "\r\n" : piece);
        }
        scoped_free char *encoded = evhttp_uriencode(buf_str(&sent), -1, 1);
        scoped_free char *body = xprintf("a=%s&b=%s", encoded, encoded);
        CHECK(parse(&page, body) == 0 && page.typed.count == 2);
        CHECK_STR(form_value(&page, "b"), buf_str(&typed));
    }
    query_free(&page.typed);
}

int main(void)
{
    test_examples();
    test_what_a_browser_sends_comes_back();
    return 0;
}
