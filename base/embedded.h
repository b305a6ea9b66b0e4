/* Text files compiled into the program. CMakeLists.txt says which. */
#pragma once

struct embedded {
    const char *path; /* From the project's root, such as "server/worker/boot.py". */
    const char *text;
};

/* Sorted by path, and ended by an entry whose path is NULL. */
extern const struct embedded embedded_files[];

/* The file must exist. */
const char *embedded_text(const char *path) __attribute__((returns_nonnull));
