#include "base/base64.h"

#include "base/mem.h"

#include <ctype.h>
#include <openssl/evp.h>

void base64_encode(struct buf *out, const void *bytes, size_t len)
{
    scoped_free unsigned char *text = xalloc((len + 2) / 3 * 4 + 1);

    buf_add(out, text, (size_t)EVP_EncodeBlock(text, bytes, (int)len));
}

bool base64_decode(struct buf *out, const char *text, size_t len)
{
    size_t padding = 0;

    while (padding < 2 && padding < len && text[len - padding - 1] == '=')
        padding++;
    /* OpenSSL would pass over white space at the ends, and padding in the middle. */
    for (size_t i = 0; i < len - padding; i++)
        if (!isalnum((unsigned char)text[i]) && text[i] != '+' && text[i] != '/')
            return false;
    if (!len)
        return true;
    scoped_free unsigned char *bytes = xalloc(len);
    int size = EVP_DecodeBlock(bytes, (const unsigned char *)text, (int)len);
    if (size < 0)
        return false;
    buf_add(out, bytes, len / 4 * 3 - padding);
    return true;
}
