#include "base/crypto.h"

#include <openssl/err.h>
#include <openssl/evp.h>
#include <openssl/pem.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define NONCE_BYTES 12
#define TAG_BYTES 16
/* They take 16 MiB. Stored keys depend on them. */
#define SCRYPT_N 16384
#define SCRYPT_R 8
#define SCRYPT_P 1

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

static EVP_MD *sha256;

/* With EVP_sha256(), OpenSSL looks the algorithm up by name for each digest. */
static void fetch_sha256(void)
{
    sha256 = EVP_MD_fetch(NULL, "SHA256", NULL);
}

/* Only a lack of memory fails OpenSSL's digests. */
struct sha256 *sha256_new(void)
{
    static pthread_once_t fetched = PTHREAD_ONCE_INIT;
    EVP_MD_CTX *context = EVP_MD_CTX_new();

    pthread_once(&fetched, fetch_sha256);
    if (!context || !EVP_DigestInit_ex(context, sha256, NULL))
        abort();
    return (struct sha256 *)context;
}

void sha256_add(struct sha256 *hash, const void *bytes, size_t len)
{
    if (!EVP_DigestUpdate((EVP_MD_CTX *)hash, bytes, len))
        abort();
}

void sha256_end(struct sha256 *hash, char out[DIGEST_SIZE])
{
    unsigned char digest[32];

    if (!EVP_DigestFinal_ex((EVP_MD_CTX *)hash, digest, NULL))
        abort();
    hex_encode(digest, sizeof(digest), out);
}

void sha256_restart(struct sha256 *hash)
{
    if (!EVP_DigestInit_ex((EVP_MD_CTX *)hash, sha256, NULL))
        abort();
}

void sha256_free(struct sha256 *hash)
{
    EVP_MD_CTX_free((EVP_MD_CTX *)hash);
}

void sha256_hex2(const void *first, size_t first_len, const void *second, size_t second_len,
                 char out[DIGEST_SIZE])
{
    struct sha256 *hash = sha256_new();

    sha256_add(hash, first, first_len);
    sha256_add(hash, second, second_len);
    sha256_end(hash, out);
    sha256_free(hash);
}

void sha256_hex(const void *bytes, size_t len, char out[DIGEST_SIZE])
{
    sha256_hex2(bytes, len, "", 0, out);
}

bool rsa_sign_sha256(const char *pem, const void *bytes, size_t len, struct buf *signature)
{
    char no_password[] = ""; /* With NULL, OpenSSL would ask at the terminal. */
    BIO *source = BIO_new_mem_buf(pem, -1);
    EVP_PKEY *key = PEM_read_bio_PrivateKey(source, NULL, NULL, no_password);
    EVP_MD_CTX *signer = EVP_MD_CTX_new();
    size_t size = key && EVP_PKEY_is_a(key, "RSA") ? (size_t)EVP_PKEY_get_size(key) : 0;
    char *room = buf_reserve(signature, size);
    bool done = size && EVP_DigestSignInit(signer, NULL, EVP_sha256(), NULL, key) == 1 &&
                EVP_DigestSign(signer, (unsigned char *)room, &size, bytes, len) == 1;

    buf_end_at(signature, done ? room + size : room);
    EVP_MD_CTX_free(signer);
    EVP_PKEY_free(key);
    BIO_free(source);
    ERR_clear_error();
    return done;
}

static EVP_CIPHER_CTX *aead_begin(const char *secret, const char *context,
                                  const unsigned char *nonce, bool encrypts)
{
    EVP_CIPHER_CTX *cipher = EVP_CIPHER_CTX_new();
    unsigned char key[32];
    int unused;

    if (!cipher || !EVP_Digest(secret, strlen(secret), key, NULL, EVP_sha256(), NULL) ||
        !EVP_CipherInit_ex(cipher, EVP_aes_256_gcm(), NULL, key, nonce, encrypts) ||
        !EVP_CipherUpdate(cipher, NULL, &unused, (const unsigned char *)context,
                          (int)strlen(context)))
        abort();
    return cipher;
}

void aead_encrypt(const char *secret, const char *context, const struct buf *plain, struct buf *out)
{
    unsigned char *nonce = (unsigned char *)buf_reserve(out, NONCE_BYTES + plain->len + TAG_BYTES);
    unsigned char *text = nonce + NONCE_BYTES, *tag = text + plain->len;
    int unused;

    random_bytes(nonce, NONCE_BYTES);
    EVP_CIPHER_CTX *cipher = aead_begin(secret, context, nonce, true);
    if (!EVP_CipherUpdate(cipher, text, &unused, (const unsigned char *)buf_str(plain),
                          (int)plain->len) ||
        !EVP_CipherFinal_ex(cipher, tag, &unused) ||
        !EVP_CIPHER_CTX_ctrl(cipher, EVP_CTRL_AEAD_GET_TAG, TAG_BYTES, tag))
        abort();
    EVP_CIPHER_CTX_free(cipher);
    buf_end_at(out, (char *)tag + TAG_BYTES);
}

bool aead_decrypt(const char *secret, const char *context, const struct buf *encrypted,
                  struct buf *out)
{
    if (encrypted->len < NONCE_BYTES + TAG_BYTES)
        return false;
    size_t len = encrypted->len - NONCE_BYTES - TAG_BYTES;
    unsigned char *nonce = (unsigned char *)encrypted->data, *text = nonce + NONCE_BYTES;
    unsigned char *plain = (unsigned char *)buf_reserve(out, len);
    EVP_CIPHER_CTX *cipher = aead_begin(secret, context, nonce, false);
    int unused;
    bool valid = EVP_CipherUpdate(cipher, plain, &unused, text, (int)len) &&
                 EVP_CIPHER_CTX_ctrl(cipher, EVP_CTRL_AEAD_SET_TAG, TAG_BYTES, text + len) &&
                 EVP_CipherFinal_ex(cipher, plain + len, &unused);

    EVP_CIPHER_CTX_free(cipher);
    ERR_clear_error();
    buf_end_at(out, (char *)plain + (valid ? len : 0));
    return valid;
}

void key_from_password(const char *password, const char *salt, char out[DIGEST_SIZE])
{
    unsigned char key[DIGEST_SIZE / 2];

    if (!EVP_PBE_scrypt(password, strlen(password), (const unsigned char *)salt, strlen(salt),
                        SCRYPT_N, SCRYPT_R, SCRYPT_P, 0, key, sizeof(key)))
        abort();
    hex_encode(key, sizeof(key), out);
}

void random_bytes(void *out, size_t len)
{
    if (getentropy(out, len) < 0)
        abort();
}

void random_hex(char out[DIGEST_SIZE])
{
    unsigned char bytes[32];

    random_bytes(bytes, sizeof(bytes));
    hex_encode(bytes, sizeof(bytes), out);
}
