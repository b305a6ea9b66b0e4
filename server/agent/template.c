#include "server/agent/template.h"

#include <string.h>

void template_fill(struct buf *out, const char *text, const char *const *slots)
{
    while (*text) {
        const char *const *slot = slots;
        while (*slot && strncmp(text, *slot, strlen(*slot)) != 0)
            slot += 2;
        if (*slot) {
            buf_puts(out, slot[1]);
            text += strlen(*slot);
        } else {
            buf_putc(out, *text++);
        }
    }
}
