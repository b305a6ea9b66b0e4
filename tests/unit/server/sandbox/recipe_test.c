/* Random requirements are accepted exactly when a regular expression for a pin matches them. */
#include "base/json/write.h"
#include "base/mem.h"
#include "server/sandbox/recipe.h"
#include "tests/unit/check.h"

#include <regex.h>

static bool is_accepted(const char *requirement)
{
    scoped_buf struct buf config = {0};
    scoped_buf struct buf recipes = {0};
    struct error err;

    json_open(&config, NULL, '{');
    json_open(&config, "data", '{');
    json_open(&config, "packages", '[');
    json_put_str(&config, NULL, requirement);
    json_close(&config, ']');
    json_close(&config, '}');
    json_close(&config, '}');
    if (recipes_read(json_of(&config), &recipes, &err) == 0)
        return true;
    CHECK_STR(err.field, "runtimes.data.packages");
    return false;
}

int main(void)
{
    static const char *const parts[] = {"Py", "-", "x", "[", "a,b", "]", "==", "1", ".0", "+c"};
    static const char *const noise[] = {"=", "==", ">", "*", " ", "\n", "/", ":", ";",
                                        "@", "-",  ".", "[", "]", ",",  "#", "é", ""};
    uint64_t seed = 1;
    int accepted = 0;
    regex_t pin;

    CHECK(regcomp(&pin, "^[[:alnum:]][[:alnum:]._-]*(\\[[[:alnum:]._,-]*])?==[0-9][[:alnum:].!+]*$",
                  REG_EXTENDED | REG_NOSUB) == 0);
    for (int round = 0; round < 20000; round++) {
        scoped_buf struct buf text = {0};
        for (size_t i = 0; i < countof(parts); i++)
            buf_puts(&text, draw(&seed, 6) ? parts[i] : noise[draw(&seed, countof(noise))]);
        bool matches = regexec(&pin, buf_str(&text), 0, NULL, 0) == 0;
        CHECK(is_accepted(buf_str(&text)) == matches);
        accepted += matches;
    }
    regfree(&pin);
    CHECK(accepted > 2000 && accepted < 18000);
    return 0;
}
