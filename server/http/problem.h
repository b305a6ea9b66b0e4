/* Errors as RFC 9457 problem documents. */
#pragma once

#include "base/buf.h"
#include "base/error.h"

#define PROBLEM_TYPE "application/problem+json"

int problem_status(const struct error *err);
/* The reason phrase of a status that this server sends. */
const char *status_phrase(int status);
void problem_write(struct buf *out, int status, const struct error *err, const char *request_id);
/* The same, but leaves the object open. */
void problem_open(struct buf *out, int status, const struct error *err, const char *request_id);
