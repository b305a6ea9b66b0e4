/* A statement as storage/db.h has it written, in the words of each database. The caller frees it.
 */
#pragma once

char *dialect_sqlite(const char *sql);
/* `parameters` gets the highest number that a parameter has. */
char *dialect_postgres(const char *sql, int *parameters);
