#include "server/sandbox/kubernetes/keystream.h"

#include <endian.h>
#include <openssl/evp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

static void make_block(struct keystream *stream)
{
    uint64_t number = htobe64(stream->position / KEYSTREAM_BLOCK);
    EVP_MD_CTX *hash = EVP_MD_CTX_new();

    if (!hash || !EVP_DigestInit_ex(hash, EVP_shake128(), NULL) ||
        !EVP_DigestUpdate(hash, stream->key, strlen(stream->key)) ||
        !EVP_DigestUpdate(hash, &number, sizeof(number)) ||
        !EVP_DigestFinalXOF(hash, stream->block, KEYSTREAM_BLOCK))
        abort();
    EVP_MD_CTX_free(hash);
}

void keystream_apply(struct keystream *stream, char *bytes, size_t len)
{
    for (size_t part; len > 0; bytes += part, len -= part, stream->position += part) {
        size_t offset = stream->position % KEYSTREAM_BLOCK;
        part = MIN(len, KEYSTREAM_BLOCK - offset);
        if (offset == 0)
            make_block(stream);
        for (size_t i = 0; i < part; i++)
            bytes[i] = (char)(bytes[i] ^ stream->block[offset + i]);
    }
}
