/* Preloaded into Triton, to mend what no flag of its reaches. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <locale.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <time.h>

/* libc's own, looked up on first use: other libraries' constructors may run before ours. */
static void *original(void *_Atomic *found, const char *name) {
    if (!*found) *found = dlsym(RTLD_NEXT, name);
    return *found;
}

static bool is_python_backend(const void *caller) {
    Dl_info from;
    return dladdr(caller, &from) && strstr(from.dli_fname, "libtriton_python.so");
}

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
    if (!is_python_backend(caller)) return false;
    clock_gettime(CLOCK_REALTIME, deadline);
    deadline->tv_sec += 1;
    return !a_backend_has_died();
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

/* Triton takes an API key only as an argument, and every user of the machine can read those. So
 * the launcher passes the name of a variable, and `main` gets the key in its place. The kernel goes
 * on showing the original strings. glibc gives constructors the arguments of `main`. */
#define KEY_VARIABLE "MOE_TRITON_API_KEY"

__attribute__((constructor)) static void fill_in_api_key(int count, char **arguments) {
    const char *key = getenv(KEY_VARIABLE);
    if (!key || strcmp(program_invocation_short_name, "tritonserver") != 0) return;
    for (int i = 1; i < count; i++) {
        const char *given = arguments[i], *name = strstr(given, "=$" KEY_VARIABLE);
        if (name && asprintf(&arguments[i], "%.*s=%s", (int)(name - given), given, key) < 0) abort();
    }
}

/* Every prompt and answer passes through the Python backend's regions in /dev/shm. It makes them
 * readable by all, and then sets that mode again, so a umask is no help. */

static mode_t private_for(const void *caller, mode_t mode) {
    return is_python_backend(caller) ? mode & S_IRWXU : mode;
}

int shm_open(const char *name, int flags, mode_t mode) {
    static void *_Atomic found;
    int (*open_region)(const char *, int, mode_t) = original(&found, __func__);
    return open_region(name, flags, private_for(__builtin_return_address(0), mode));
}

int fchmod(int descriptor, mode_t mode) {
    static void *_Atomic found;
    int (*set_mode)(int, mode_t) = original(&found, __func__);
    return set_mode(descriptor, private_for(__builtin_return_address(0), mode));
}
