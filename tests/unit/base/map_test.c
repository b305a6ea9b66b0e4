#include "base/map.h"
#include "tests/unit/check.h"

#define NAMES 200

static void test_agrees_with_an_array(void)
{
    scoped_map struct map map = {0};
    char *expected[NAMES] = {0};
    char values[8], name[16];
    uint64_t seed = 1;

    for (int round = 0; round < 50000; round++) {
        uint32_t index = draw(&seed, NAMES);
        snprintf(name, sizeof(name), "%u", index);
        CHECK(map_get(&map, name) == expected[index]);
        expected[index] = draw(&seed, 3) ? &values[draw(&seed, sizeof(values))] : NULL;
        if (expected[index])
            map_put(&map, name, expected[index]);
        else
            map_remove(&map, name);
    }
}

static void test_counters(void)
{
    scoped_map struct map map = {0};

    CHECK(map_count_up(&map, "a") == 1);
    CHECK(map_count_up(&map, "") == 1);
    CHECK(map_count_up(&map, "a") == 2);
    map_free(&map);
    CHECK(map_count_up(&map, "a") == 1);
}

int main(void)
{
    test_agrees_with_an_array();
    test_counters();
}
