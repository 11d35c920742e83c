// Work for other threads that must not need the GIL, since the main thread may be holding it.

#include <signal.h>
#include <unistd.h>

#include <chrono>
#include <cstdint>
#include <mutex>
#include <string>
#include <thread>

namespace {

// Never destroyed, since its thread runs until the process ends.
struct Alarm {
  std::mutex lock;
  std::once_flag started;
  int64_t ticks_left = 0;  // none while it is off
  std::string text;
}& alarm_state = *new Alarm;

constexpr int kTicksPerSecond = 2;

// It counts its own ticks, so the time for which the process was suspended does not count.
void count_down() {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  while (true) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1000 / kTicksPerSecond));
    const std::lock_guard<std::mutex> guard(alarm_state.lock);
    if (alarm_state.ticks_left && --alarm_state.ticks_left == 0) {
      [[maybe_unused]] const auto written = write(2, alarm_state.text.data(), alarm_state.text.size());
      _exit(1);
    }
  }
}

}  // namespace

// Unless it is called again within `seconds`, the process prints `text` and ends. Zero is never.
extern "C" void kvstore_hvd_set_alarm(double seconds, const char* text) {
  std::call_once(alarm_state.started, [] { std::thread(count_down).detach(); });
  const std::lock_guard<std::mutex> guard(alarm_state.lock);
  alarm_state.ticks_left = seconds < 1e15 ? seconds * kTicksPerSecond : 0;
  alarm_state.text = text;
}

// A task for MXNet's engine. `call` is mirrored in process/tuning.py.
extern "C" void kvstore_hvd_limit_threads(void*, void* call) {
  struct Call {
    int (*set)(int);
    intptr_t count;
  } const& limit = *static_cast<Call*>(call);
  limit.set(limit.count);
}
