#include "base/crypto.h"

#include <openssl/evp.h>
#include <openssl/rand.h>
#include <stdlib.h>

void hex_encode(const void *bytes, size_t len, char *out)
{
    static const char digits[] = "0123456789abcdef";
    const unsigned char *in = bytes;

    for (size_t i = 0; i < len; i++) {
        *out++ = digits[in[i] >> 4];
        *out++ = digits[in[i] & 15];
    }
    *out = '\0';
}

void sha256_hex2(const void *first, size_t first_len, const void *second, size_t second_len,
                 char out[DIGEST_SIZE])
{
    EVP_MD_CTX *context = EVP_MD_CTX_new();
    unsigned char digest[32];

    /* Only a lack of memory fails these. */
    if (!context || !EVP_DigestInit_ex(context, EVP_sha256(), NULL) ||
        !EVP_DigestUpdate(context, first, first_len) ||
        !EVP_DigestUpdate(context, second, second_len) ||
        !EVP_DigestFinal_ex(context, digest, NULL))
        abort();
    EVP_MD_CTX_free(context);
    hex_encode(digest, sizeof(digest), out);
}

void sha256_hex(const void *bytes, size_t len, char out[DIGEST_SIZE])
{
    sha256_hex2(bytes, len, "", 0, out);
}

void random_bytes(void *out, size_t len)
{
    if (RAND_bytes(out, (int)len) != 1)
        abort();
}

void random_hex(char out[DIGEST_SIZE])
{
    unsigned char bytes[32];

    random_bytes(bytes, sizeof(bytes));
    hex_encode(bytes, sizeof(bytes), out);
}
