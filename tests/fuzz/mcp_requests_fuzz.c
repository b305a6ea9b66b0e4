/* What a client sends to POST /mcp: the message, then a line for each of its three headers. */
#include "api/mcp/arguments.h"
#include "api/mcp/message.h"
#include "api/mcp/results.h"
#include "tests/fuzz/fuzz.h"

static void read_call(const struct mcp_message *message)
{
    struct mcp_arguments arguments;
    scoped_buf struct buf response = {0};
    struct error err;

    if (mcp_arguments_read(message->name, message->arguments, &arguments, &err) == 0) {
        bool begins_work = arguments.tool == MCP_RUN_PYTHON || arguments.tool == MCP_AGENT;
        CHECK(begins_work == (*arguments.digest != '\0'));
        CHECK(*arguments.run ? id_valid("run", arguments.run) : begins_work);
    } else {
        mcp_open_result(&response, message->id, message->is_stateless);
        mcp_put_refusal(&response, &err);
        mcp_close_result(&response);
        check_written(&response);
    }
    mcp_arguments_free(&arguments);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    scoped_free char *text = xmemdup(data, size);
    scoped_buf struct buf response = {0};
    struct mcp_message message;
    struct mcp_headers headers;
    struct error err;
    char *rest = text;
    const char *body = strsep(&rest, "\n");

    headers.version = strsep(&rest, "\n");
    headers.method = strsep(&rest, "\n");
    headers.name = strsep(&rest, "\n");
    int fault = mcp_message_read(body, strlen(body), &message, &err)
                    ?: mcp_message_check(&message, &headers, &err);
    if (fault)
        mcp_write_error(&response, message.id, fault, err.message, message.version);
    else
        mcp_write_progress(&response, message.progress_token, 1, &(struct buf){text, size});
    check_written(&response);
    if (!fault)
        read_call(&message);
    return 0;
}
