/* Gives each file named to a fuzz target, without libFuzzer. */
#include "base/file.h"
#include "tests/fuzz/fuzz.h"

int main(int argc, char **argv)
{
    struct error err;

    CHECK(argc > 1);
    for (int i = 1; i < argc; i++) {
        scoped_buf struct buf input = {0};
        CHECK(file_read(argv[i], MIB, &input, &err) == 0);
        LLVMFuzzerTestOneInput((const uint8_t *)buf_str(&input), input.len);
    }
    return 0;
}
