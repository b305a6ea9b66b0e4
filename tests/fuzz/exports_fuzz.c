/* The file format of an export. Its hashes stop most changes early; journals_fuzz.c goes on from
 * there. */
#include "server/archive/export_reader.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct export_reader *reader = export_reader_new(NULL);
    const char *text = (const char *)data;
    struct error err;

    if (export_reader_feed(reader, text, size / 2, &err) == 0 &&
        export_reader_feed(reader, text + size / 2, size - size / 2, &err) == 0 &&
        export_reader_end(reader, &err) == 0)
        CHECK(record_ended(export_reader_record(reader)));
    export_reader_free(reader);
    return 0;
}
