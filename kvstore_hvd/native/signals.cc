// What Python's signal handlers cannot do: tell who has sent a signal, and act without the GIL.

#include <dlfcn.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>

namespace {

constexpr int kCrashes[] = {SIGSEGV, SIGBUS, SIGFPE};

// Children share this page, so even one that was forked earlier learns that the rank now saves.
auto* const rank_saves = static_cast<std::atomic<bool>*>(
    mmap(nullptr, 1, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
pid_t rank;
bool always_spared;

void die_of(int number) {
  signal(number, SIG_DFL);
  sigset_t only;
  sigemptyset(&only);
  sigaddset(&only, number);
  pthread_sigmask(SIG_UNBLOCK, &only, nullptr);
  raise(number);
}

}  // namespace

extern "C" void kvstore_hvd_spare_children() { *rank_saves = true; }

// A scheduler warns every process of a job, but a rank needs its children until it has saved. So
// a child ends only on a signal from `parent`, from itself, or once `parent` has gone.
extern "C" void kvstore_hvd_obey_parent(int number, int parent, int always) {
  rank = parent, always_spared = always;
  struct sigaction action = {};
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  action.sa_sigaction = [](int number, siginfo_t* info, void*) {
    const bool from_outside = info->si_pid != rank && info->si_pid != getpid();
    const bool spared = from_outside && (always_spared || *rank_saves) && kill(rank, 0) == 0;
    if (!spared) die_of(number);
  };
  sigaction(number, &action, nullptr);
}

// MXNet's handler for a crash calls exit(), which joins the engine's threads and may wait for ever.
extern "C" void kvstore_hvd_die_of_crashes(void* function_of_mxnet) {
  Dl_info mxnet, owner;
  dladdr(function_of_mxnet, &mxnet);
  for (const int number : kCrashes) {
    struct sigaction action;
    sigaction(number, nullptr, &action);
    const bool known = dladdr(reinterpret_cast<void*>(action.sa_handler), &owner);
    if (known && owner.dli_fbase == mxnet.dli_fbase) signal(number, SIG_DFL);
  }
  // A handler of the script's, such as faulthandler's, still passes the signal on to MXNet's. In
  // that exit() this signal alone is blocked, and this runs before the engine is destroyed.
  const auto if_crashed = [](int status, void*) {
    sigset_t blocked;
    pthread_sigmask(SIG_BLOCK, nullptr, &blocked);
    int count = 0, crash = 0;
    for (const int number : kCrashes) {
      if (sigismember(&blocked, number)) ++count, crash = number;
    }
    if (status != 0 && count == 1) die_of(crash);
  };
  on_exit(if_crashed, nullptr);
}
