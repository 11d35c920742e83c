// Preloaded into mpirun, which unblocks SIGTERM, and on getting it kills the ranks two seconds later.
// A longer delay of its own would also hold back the ranks' output, and the end of a crashed job.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>

int sigaction(int number, const struct sigaction* action, struct sigaction* previous) {
  int (*real)(int, const struct sigaction*, struct sigaction*) = dlsym(RTLD_NEXT, "sigaction");
  const struct sigaction ignore = {.sa_handler = SIG_IGN};
  const int is_handler = number == SIGTERM && action && action->sa_handler != SIG_DFL;
  return real(number, is_handler ? &ignore : action, previous);
}

sighandler_t signal(int number, sighandler_t handler) {
  const struct sigaction action = {.sa_handler = handler, .sa_flags = SA_RESTART};
  struct sigaction previous;
  return sigaction(number, &action, &previous) ? SIG_ERR : previous.sa_handler;
}
