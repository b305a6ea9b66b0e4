/* Digests, signatures, encryption and random bytes, from OpenSSL. */
#pragma once

#include "base/buf.h"

#include <stdbool.h>

/* 64 lower-case hexadecimal digits and a NUL. */
#define DIGEST_SIZE 65

/* `out` takes 2 * `len` + 1 bytes. */
void hex_encode(const void *bytes, size_t len, char *out);
void sha256_hex(const void *bytes, size_t len, char out[DIGEST_SIZE]);
/* The digest of two pieces, one after the other. */
void sha256_hex2(const void *first, size_t first_len, const void *second, size_t second_len,
                 char out[DIGEST_SIZE]);

/* A digest of pieces as they come. */
struct sha256 *sha256_new(void);
void sha256_add(struct sha256 *hash, const void *bytes, size_t len);
/* It may then only be restarted or freed. */
void sha256_end(struct sha256 *hash, char out[DIGEST_SIZE]);
void sha256_restart(struct sha256 *hash);
void sha256_free(struct sha256 *hash);

/* Appends a signature as in PKCS #1 v1.5. Returns false unless `pem` is an RSA private key that has
 * no password. */
bool rsa_sign_sha256(const char *pem, const void *bytes, size_t len, struct buf *signature);

/* Appends a random nonce, the AES-256-GCM cipher text and its tag. The key is the digest of
 * `secret`, which must be too long to guess. `context` is authenticated, and not stored. */
void aead_encrypt(const char *secret, const char *context, const struct buf *plain,
                  struct buf *out);
/* Returns false, and appends nothing, unless that made `encrypted` with the same two texts. */
bool aead_decrypt(const char *secret, const char *context, const struct buf *encrypted,
                  struct buf *out);

/* Makes such a secret from one that may be short, by scrypt. It is slow on purpose. */
void key_from_password(const char *password, const char *salt, char out[DIGEST_SIZE]);

/* At most 256. */
void random_bytes(void *out, size_t len);
/* 256 random bits. */
void random_hex(char out[DIGEST_SIZE]);
