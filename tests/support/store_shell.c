/*
 * store_shell DIRECTORY URL: a store, driven by lines of JSON. See store_shell.py.
 * Each line is a list of jobs, all queued at once; the answer is a list of their outcomes.
 */
#include "base/json/write.h"
#include "base/mem.h"
#include "storage/db.h"
#include "storage/store.h"

#include <event2/event.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

#define MAX_SHOWN 1000

struct task {
    struct json steps;
    struct buf rows;
    struct error err;
};

static struct store *store;
static sem_t gate;

/* Longer texts are shown as their size. */
static void add_row(struct buf *rows, struct stmt *stmt, int columns)
{
    json_open(rows, NULL, '[');
    for (int i = 0; i < columns; i++) {
        if (db_size(stmt, i) > MAX_SHOWN)
            json_put_int(rows, NULL, (int64_t)db_size(stmt, i));
        else
            json_put_str(rows, NULL, db_is_null(stmt, i) ? NULL : db_text(stmt, i));
    }
    json_close(rows, ']');
}

static int run_step(struct db *db, struct json step, struct buf *rows, struct error *err)
{
    scoped_free char *run = json_strdup(json_get(step, "run"));
    scoped_free char *query = json_strdup(json_get(step, "query"));
    scoped_free char *scan = json_strdup(json_get(step, "scan"));
    struct json nested = json_get(step, "nested");
    int64_t left = json_int(json_get(step, "limit"), INT64_MAX);
    int more = 0;

    if (run)
        return db_run(db, err, run, "");
    if (!query && !scan)
        return error_set(err, ERR_CONFLICT, "refused", "the job refuses");
    scoped_stmt struct stmt *stmt =
        scan ? db_scan(db, err, scan, "") : db_query(db, err, query, "");
    while (left-- && (more = db_step(db, stmt, err)) > 0) {
        if (nested.text && run_step(db, nested, rows, err) < 0)
            return -1;
        add_row(rows, stmt, (int)json_int(json_get(step, "columns"), 1));
    }
    return more < 0 ? -1 : 0;
}

static int run_task(struct db *db, void *arg, struct error *err)
{
    struct task *task = arg;

    json_each (step, task->steps)
        if (run_step(db, step, &task->rows, err) < 0 && !json_get(step, "ignored").text)
            return -1;
    return 0;
}

static void on_done(void *arg, const struct error *err)
{
    struct task *task = arg;

    if (task && err)
        task->err = *err;
}

/* Holds up the writer, so that what is queued meanwhile makes one group. */
static int wait_at_gate(struct db *db, void *arg, struct error *err)
{
    return sem_wait(&gate);
}

static void answer(struct task *task, struct buf *out)
{
    json_close(&task->rows, ']');
    if (task->err.code)
        json_put_str(out, NULL, task->err.code);
    else
        json_put(out, NULL, json_of(&task->rows));
    buf_free(&task->rows);
}

static void run_line(struct json jobs)
{
    size_t count = (size_t)json_count(jobs);
    scoped_free struct task *tasks = xalloc(count * sizeof(*tasks));
    scoped_buf struct buf out = {0};
    struct task *task = tasks;

    if (count > 1)
        store_write(store, wait_at_gate, on_done, NULL);
    json_each (job, jobs) {
        struct json reads = json_get(job, "read");
        task->steps = reads.text ? reads : json_get(job, "write");
        json_open(&task->rows, NULL, '[');
        if (reads.text)
            store_read(store, "p", run_task, on_done, task++);
        else
            store_write(store, run_task, on_done, task++);
    }
    if (count > 1)
        sem_post(&gate);
    store_drain(store);
    json_open(&out, NULL, '[');
    for (size_t i = 0; i < count; i++)
        answer(&tasks[i], &out);
    json_close(&out, ']');
    puts(out.data);
}

static void stop_waiting(int number)
{
    store_stop_waiting(store); /* NOLINT(bugprone-signal-handler,cert-sig30-c): sets an atomic. */
}

int main(int argc, char **argv)
{
    struct event_base *base = event_base_new();
    scoped_free char *line = NULL;
    size_t size = 0;
    struct json jobs;
    struct error err;

    setvbuf(stdout, NULL, _IOLBF, 0);
    sem_init(&gate, 0, 0);
    store = store_open(base, &(struct store_options){argv[1], argv[2]}, &err);
    if (store) {
        signal(SIGTERM, stop_waiting);
        printf("%lld\n", (long long)store_epoch(store));
    }
    while (store && getline(&line, &size, stdin) > 0 &&
           json_parse(line, strlen(line), &jobs, &err) == 0)
        run_line(jobs);
    if (!store)
        fprintf(stderr, "%s\n", err.message);
    signal(SIGTERM, SIG_IGN);
    store_close(store);
    event_base_free(base);
    return !store;
}
