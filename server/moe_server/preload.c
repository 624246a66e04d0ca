/* Preloaded into Triton, to mend what no flag of its reaches. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <locale.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdbool.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>

/* The Python backend starts an interpreter that ignores the environment, and so takes file names to
 * be ASCII unless the process has chosen a locale already. */
__attribute__((constructor)) static void use_utf8(void) { setlocale(LC_CTYPE, "C.UTF-8"); }

/* The Python backend gives a model's process one second of wall-clock time to show that it lives.
 * A laptop that sleeps, or swaps, during `execute` overruns that. Triton then frees requests that
 * the model still answers, and crashes. So here its waits time out only once a process has died. */

static bool a_backend_has_died(void) {
    siginfo_t child = {0};
    return waitid(P_ALL, 0, &child, WEXITED | WNOHANG | WNOWAIT) != 0 || child.si_pid != 0;
}

static bool extend(const void *caller, struct timespec *deadline) {
    Dl_info from;
    if (!dladdr(caller, &from) || !strstr(from.dli_fname, "libtriton_python.so")) return false;
    clock_gettime(CLOCK_REALTIME, deadline);
    deadline->tv_sec += 1;
    return !a_backend_has_died();
}

/* libc's own, looked up on first use: other libraries' constructors may run before ours. */
static void *original(void *_Atomic *found, const char *name) {
    if (!*found) *found = dlsym(RTLD_NEXT, name);
    return *found;
}

int sem_timedwait(sem_t *semaphore, const struct timespec *until) {
    static void *_Atomic found;
    int (*wait)(sem_t *, const struct timespec *) = original(&found, __func__);
    struct timespec deadline = *until;
    while (wait(semaphore, &deadline) != 0) {
        int error = errno;
        if (error != ETIMEDOUT || !extend(__builtin_return_address(0), &deadline)) {
            errno = error;
            return -1;
        }
    }
    return 0;
}

int pthread_mutex_timedlock(pthread_mutex_t *mutex, const struct timespec *until) {
    static void *_Atomic found;
    int (*lock)(pthread_mutex_t *, const struct timespec *) = original(&found, __func__);
    struct timespec deadline = *until;
    int error;
    do error = lock(mutex, &deadline);
    while (error == ETIMEDOUT && extend(__builtin_return_address(0), &deadline));
    return error;
}
