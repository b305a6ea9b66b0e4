/* What `reprise doctor` asks of a PostgreSQL database. It stores nothing there. Blocks. */
#pragma once

struct key_secrets;

enum severity {
    SEVERITY_OK,
    SEVERITY_NOTE,
    SEVERITY_WARN,
    SEVERITY_FAIL,
};

/* `remedy` may be "". No text has the URL's password. */
typedef void diagnosis_visitor(void *arg, enum severity severity, const char *part,
                               const char *finding, const char *remedy);

/* `secrets` may be NULL. */
void diagnose_database(const char *url, const struct key_secrets *secrets, diagnosis_visitor *visit,
                       void *arg);
