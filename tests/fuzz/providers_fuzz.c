/* A provider's response, as a stream and as one body, in every API. */
#include "server/model/echo.h"
#include "tests/fuzz/fuzz.h"

struct reading {
    struct model model;
    struct answer answer;
};

static bool on_event(void *arg, const struct sse_event *event)
{
    struct reading *reading = arg;

    reading->model.provider->read_event(&reading->model, event, &reading->answer);
    return !reading->answer.ended && reading->answer.fault == FAULT_NONE;
}

static void finish(struct reading *reading)
{
    scoped_buf struct buf calls = {0};
    scoped_buf struct buf echo = {0};

    answer_judge(&reading->answer);
    if (reading->answer.fault == FAULT_NONE) {
        answer_finish(&reading->answer, &calls);
        echo_write(&reading->model, reading->model.provider, &(struct prompt){0}, &reading->answer,
                   &echo);
    }
    if (calls.len)
        check_written(&calls);
    if (echo.len)
        check_written(&echo);
    answer_reset(&reading->answer);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    const struct provider *providers[] = {&openai_provider, &anthropic_provider,
                                          &responses_provider};
    scoped_buf struct buf body = {0};

    buf_add(&body, data, size);
    for (size_t i = 0; i < countof(providers); i++) {
        struct reading reading = {.model = {.provider = providers[i]}};
        struct sse sse = {.limit = 2 * KIB};
        answer_reset(&reading.answer);
        if (sse_feed(&sse, body.data, size / 2, on_event, &reading) == SSE_MORE)
            sse_feed(&sse, body.data + size / 2, size - size / 2, on_event, &reading);
        sse_free(&sse);
        finish(&reading);
        providers[i]->read_body(&reading.model, size % 2 ? 200 : 400, &body, &reading.answer);
        finish(&reading);
    }
    return 0;
}
