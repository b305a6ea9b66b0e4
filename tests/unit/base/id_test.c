#include "base/id.h"
#include "base/mem.h"
#include "tests/unit/check.h"

static void test_ids_sort_in_the_order_made(void)
{
    char last[ID_SIZE] = "", id[ID_SIZE];

    for (int i = 0; i < 20000; i++) {
        id_new("run", id);
        CHECK(id_valid("run", id) && strcmp(last, id) < 0);
        memcpy(last, id, sizeof(id));
    }
}

static void test_forms(void)
{
    static const char *const refused[] = {
        "",
        "run",
        "run_",
        "run_0123456789abcdefghjkmnpqr",
        "run_0123456789abcdefghjkmnpqrst",
        "run_0123456789ABCDEFGHJKMNPQRS",
        "run_0123456789abcdefghjkmnpqru",
        "run_0123456789abcdefghjkmnpqrs/..",
        "run-0123456789abcdefghjkmnpqrs",
        "key_0123456789abcdefghjkmnpqrs",
    };

    CHECK(id_valid("run", "run_0123456789abcdefghjkmnpqrs"));
    for (size_t i = 0; i < countof(refused); i++)
        CHECK(!id_valid("run", refused[i]));
}

int main(void)
{
    test_ids_sort_in_the_order_made();
    test_forms();
}
