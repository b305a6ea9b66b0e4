/* A server's commits on PostgreSQL. Each passes the fence, and none is left to a guess. */
#pragma once

#include "storage/drivers/postgres/connection.h"

struct pg_writer {
    struct pg_connection *connection; /* To the target of a server that has registered. */
    int64_t session;                  /* As in its row of `fences`. */
};

/* As `write` in storage/drivers/driver.h. */
int pg_write(struct pg_writer *writer, const struct jobs *jobs, struct error *err);
