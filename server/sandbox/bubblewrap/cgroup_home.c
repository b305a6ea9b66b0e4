#include "base/crypto.h"
#include "base/file.h"
#include "base/mem.h"
#include "server/sandbox/bubblewrap/cgroup.h"

#include <dirent.h>
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define SERVER_LEAF "reprise-server"

/* Fields of a line of mountinfo, from its start and from the " - " in it. */
enum {
    MOUNT_ROOT = 3,
    MOUNT_POINT = 4,
    MOUNT_TYPE = 2,
    MOUNT_OPTIONS = 4,
    MOUNT_FIELDS = 5
};

/* Whether a list, divided by commas or white space, has the word. */
static bool has_word(const char *list, const char *word)
{
    while (*list) {
        size_t len = strcspn(list, ", \n");
        if (len == strlen(word) && memcmp(list, word, len) == 0)
            return true;
        list += len + (list[len] != '\0');
    }
    return false;
}

static char *find_membership(const char *memberships, const char *controller)
{
    scoped_free char *copy = xstrdup(memberships);
    char *rest = copy;

    for (char *line; (line = strsep(&rest, "\n"));) {
        strsep(&line, ":");
        const char *controllers = strsep(&line, ":");
        if (line && (*controller ? has_word(controllers, controller) : !*controllers))
            return xstrdup(line);
    }
    return NULL;
}

static bool split_fields(char *text, const char *fields[MOUNT_FIELDS])
{
    for (int i = 0; i < MOUNT_FIELDS; i++)
        fields[i] = strsep(&text, " ");
    return fields[MOUNT_FIELDS - 1] != NULL;
}

/* What follows `root` in `path`, or NULL if the path is not under it. */
static const char *beneath(const char *path, const char *root)
{
    size_t len = strcmp(root, "/") == 0 ? 0 : strlen(root);

    if (strncmp(path, root, len) != 0 || (path[len] != '/' && path[len] != '\0') ||
        strncmp(path + len, "/..", 3) == 0)
        return NULL;
    return strcmp(path + len, "/") == 0 ? "" : path + len;
}

char *cgroup_locate(const char *memberships, const char *mounts, const char *controller)
{
    scoped_free char *own = find_membership(memberships, controller);
    scoped_free char *copy = xstrdup(mounts);
    char *rest = copy;

    for (char *line; own && (line = strsep(&rest, "\n"));) {
        const char *place[MOUNT_FIELDS];
        const char *kind[MOUNT_FIELDS];
        if (!split_fields(strstr(line, " - "), kind) || !split_fields(line, place) ||
            strcmp(kind[MOUNT_TYPE], *controller ? "cgroup" : "cgroup2") != 0 ||
            (*controller && !has_word(kind[MOUNT_OPTIONS], controller)))
            continue;
        const char *relative = beneath(own, place[MOUNT_ROOT]);
        if (relative)
            return xprintf("%s%s", place[MOUNT_POINT], relative);
    }
    return NULL;
}

/* Empty if it cannot be read. */
static char *read_text(const char *directory, const char *file)
{
    scoped_free char *path = xprintf("%s/%s", directory, file);
    struct buf text = {0};

    if (file_read(path, 16 * MIB, &text, IGNORE_ERROR) < 0)
        buf_free(&text);
    return buf_take(&text);
}

static bool lists_controllers(const char *directory, const char *file)
{
    scoped_free char *list = read_text(directory, file);

    return has_word(list, "memory") && has_word(list, "pids");
}

static bool holds_only_us(const char *directory)
{
    scoped_free char *members = read_text(directory, "cgroup.procs");
    scoped_free char *us = xprintf("%d\n", getpid());

    return strcmp(members, us) == 0;
}

static int move_to_leaf(const char *own, struct error *err)
{
    scoped_free char *leaf = xprintf("%s/" SERVER_LEAF, own);

    if (mkdir(leaf, 0755) < 0 && errno != EEXIST)
        return error_errno(err, "cannot create the cgroup %s", leaf);
    if (cgroup_write(leaf, "cgroup.procs", "0", err) < 0)
        return -1;
    return cgroup_write(own, "cgroup.subtree_control", "+memory +pids", err);
}

/* In version 2, no cgroup but the root may both hold processes and give controllers to children.
 * The server steps down into a leaf if it is alone; other processes are not ours to move, so
 * sandboxes then go beside its cgroup, if the parent allows. */
static char *choose_unified_parent(const char *own, struct error *err)
{
    if (lists_controllers(own, "cgroup.subtree_control"))
        return xstrdup(own);
    if (holds_only_us(own))
        return move_to_leaf(own, err) < 0 ? NULL : xstrdup(own);

    scoped_free char *parent = xmemdup(own, (size_t)(strrchr(own, '/') - own));
    scoped_free char *members = xprintf("%s/cgroup.procs", parent);
    if (lists_controllers(parent, "cgroup.subtree_control") && access(members, W_OK) == 0)
        return xstrdup(parent);
    error_set(err, ERR_UNAVAILABLE, "sandbox_unavailable",
              "the server shares the cgroup %s with other processes", own);
    return NULL;
}

static int find_parents(struct cgroup_home *home, struct error *err)
{
    static const char *const names[CGROUP_CONTROLLERS] = {"memory", "pids", "cpuacct"};
    scoped_free char *memberships = read_text("/proc/self", "cgroup");
    scoped_free char *mounts = read_text("/proc/self", "mountinfo");
    scoped_free char *own = cgroup_locate(memberships, mounts, "");

    home->unified = own && lists_controllers(own, "cgroup.controllers");
    scoped_free char *parent = home->unified ? choose_unified_parent(own, err) : NULL;
    if (home->unified && !parent)
        return -1;
    for (int i = 0; i < CGROUP_CONTROLLERS; i++) {
        home->parents[i] = parent ? xstrdup(parent) : cgroup_locate(memberships, mounts, names[i]);
        if (!home->parents[i])
            return error_set(err, ERR_UNAVAILABLE, "sandbox_unavailable",
                             "the server's cgroup lacks the memory or pids controller");
    }
    return 0;
}

static bool is_leftover(const struct cgroup_home *home, const char *name)
{
    size_t len = strlen(home->prefix);

    if (strncmp(name, home->prefix, len) != 0)
        return false;
    pid_t maker = (pid_t)strtol(name + len, NULL, 10);
    return maker == getpid() || (kill(maker, 0) < 0 && errno == ESRCH);
}

/* Their processes died with the server that started them. */
static void remove_leftovers(const struct cgroup_home *home, const char *parent)
{
    DIR *directory = opendir(parent);

    if (!directory)
        return;
    for (const struct dirent *entry; (entry = readdir(directory));) {
        if (is_leftover(home, entry->d_name))
            cgroup_remove(&(struct cgroup){.paths = {xprintf("%s/%s", parent, entry->d_name)}});
    }
    closedir(directory);
}

int cgroup_home_open(struct cgroup_home *home, const char *instance, struct error *err)
{
    char digest[DIGEST_SIZE];
    struct cgroup trial = {0};

    sha256_hex(instance, strlen(instance), digest);
    snprintf(home->prefix, sizeof(home->prefix), "reprise-%.16s-", digest);
    int status = find_parents(home, err);
    for (int i = 0; status == 0 && i < CGROUP_CONTROLLERS; i++)
        remove_leftovers(home, home->parents[i]);
    if (status == 0)
        status = cgroup_create(home, 0, (int64_t)(64 * MIB), 1, &trial, err);
    cgroup_remove(&trial);
    if (status < 0)
        cgroup_home_close(home);
    return status;
}

void cgroup_home_close(struct cgroup_home *home)
{
    for (int i = 0; i < CGROUP_CONTROLLERS; i++)
        free(home->parents[i]);
    *home = (struct cgroup_home){0};
}
