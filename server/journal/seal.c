#include "server/journal/seal.h"

#include "base/crypto.h"
#include "base/mem.h"

#include <openssl/evp.h>
#include <openssl/pem.h>
#include <string.h>

#define KEY_BYTES 32
#define SIGNATURE_BYTES 64

struct seal_key {
    EVP_PKEY *pair;
    char public_key[2 * KEY_BYTES + 1];
};

int seal_key_generate(struct buf *pem, struct error *err)
{
    EVP_PKEY *pair = EVP_PKEY_Q_keygen(NULL, NULL, "ED25519");
    BIO *out = BIO_new(BIO_s_mem());
    char *text = NULL;

    if (pair && out && PEM_write_bio_PrivateKey(out, pair, NULL, NULL, 0, NULL, NULL)) {
        long len = BIO_get_mem_data(out, &text);
        buf_add(pem, text, (size_t)len);
    }
    BIO_free(out);
    EVP_PKEY_free(pair);
    if (!pem->len)
        return error_set(err, ERR_INTERNAL, "system_error", "OpenSSL cannot make an Ed25519 key");
    return 0;
}

struct seal_key *seal_key_parse(const struct buf *pem)
{
    unsigned char public_key[KEY_BYTES];
    size_t len = sizeof(public_key);

    BIO *in = BIO_new_mem_buf(buf_str(pem), (int)pem->len);
    /* The empty passphrase keeps OpenSSL from asking at the terminal. */
    EVP_PKEY *pair = PEM_read_bio_PrivateKey(in, NULL, NULL, "");
    BIO_free(in);
    if (!pair || !EVP_PKEY_is_a(pair, "ED25519") ||
        !EVP_PKEY_get_raw_public_key(pair, public_key, &len)) {
        EVP_PKEY_free(pair);
        return NULL;
    }
    struct seal_key *key = xalloc(sizeof(*key));
    key->pair = pair;
    hex_encode(public_key, sizeof(public_key), key->public_key);
    return key;
}

void seal_key_free(struct seal_key *key)
{
    if (key)
        EVP_PKEY_free(key->pair);
    free(key);
}

const char *seal_public_key(const struct seal_key *key)
{
    return key->public_key;
}

static char *statement(const char *run, const char *head)
{
    return xprintf("reprise-seal-1\n%s\n%s", run, head);
}

void seal_sign(const struct seal_key *key, const char *run, const char *head, struct seal *seal)
{
    scoped_free char *text = statement(run, head);
    unsigned char signature[SIGNATURE_BYTES];
    size_t len = sizeof(signature);
    EVP_MD_CTX *context = EVP_MD_CTX_new();

    /* Only a lack of memory fails these. */
    if (!context || !EVP_DigestSignInit(context, NULL, NULL, NULL, key->pair) ||
        !EVP_DigestSign(context, signature, &len, (const unsigned char *)text, strlen(text)))
        abort();
    EVP_MD_CTX_free(context);
    memcpy(seal->public_key, key->public_key, sizeof(seal->public_key));
    hex_encode(signature, sizeof(signature), seal->signature);
}

static bool hex_decode(const char *text, unsigned char *out, size_t size)
{
    size_t len = 0;

    return OPENSSL_hexstr2buf_ex(out, size, &len, text, '\0') && len == size;
}

bool seal_valid(const struct seal *seal, const char *run, const char *head)
{
    scoped_free char *text = statement(run, head);
    unsigned char public_key[KEY_BYTES], signature[SIGNATURE_BYTES];

    if (!hex_decode(seal->public_key, public_key, sizeof(public_key)) ||
        !hex_decode(seal->signature, signature, sizeof(signature)))
        return false;
    EVP_PKEY *key =
        EVP_PKEY_new_raw_public_key(EVP_PKEY_ED25519, NULL, public_key, sizeof(public_key));
    EVP_MD_CTX *context = EVP_MD_CTX_new();
    bool valid = key && context && EVP_DigestVerifyInit(context, NULL, NULL, NULL, key) == 1 &&
                 EVP_DigestVerify(context, signature, sizeof(signature),
                                  (const unsigned char *)text, strlen(text)) == 1;
    EVP_MD_CTX_free(context);
    EVP_PKEY_free(key);
    return valid;
}
