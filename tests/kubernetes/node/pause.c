/* The first process of every pod of the test cluster: holds its namespaces until told to end. */
#include <signal.h>
#include <stddef.h>

int main(void)
{
    sigset_t endings;
    int received;

    /* Reaps the orphans of a pod whose containers share their processes. */
    signal(SIGCHLD, SIG_IGN);
    sigemptyset(&endings);
    sigaddset(&endings, SIGINT);
    sigaddset(&endings, SIGTERM);
    sigprocmask(SIG_BLOCK, &endings, NULL);
    return sigwait(&endings, &received);
}
