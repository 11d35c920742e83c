#include "clock.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <mutex>
#include <vector>

#include "engine.h"

namespace {

struct Event {
  double label, begin, end;
};

// Never destroyed, since the engine's threads may outlast the process's exit handlers.
struct Books {
  std::mutex lock;
  double seconds[kAccounts] = {}, stalled = 0;
  std::vector<Event> events;
  size_t most_events = 0;
}& books = *new Books;

// The time between the moments at which two arrays are ready.
struct Span {
  int label, account;
  double times[2] = {};

  ~Span() {
    if (!times[0] || times[1] < times[0]) return;
    if (account < kAccounts) charge(Account(account), times[1] - times[0]);
    trace(label, times[0], times[1]);
  }
};

// On a spare thread, so that the time is not that of the operator which runs next.
template <typename Note>
int when_ready(Handle array, Note note) {
  if (!array) return note(), 0;
  const int cpu[] = {1, 0}, prioritized = 3;
  return engine.push([](void*, void* own) { (*static_cast<Note*>(own))(); }, new Note(note),
                     [](void* own) { delete static_cast<Note*>(own); }, cpu, &array, 1, nullptr, 0,
                     &prioritized, 0, "kvstore_hvd_mark");
}

int mark(const std::shared_ptr<Span>& span, int edge, Handle array) {
  return when_ready(array, [span, edge] { span->times[edge] = now(); });
}

// Mirrored in clock.py.
struct Moment {
  double time = NAN, stalled = NAN;
};
using Stamp = std::shared_ptr<Moment>;

}  // namespace

void charge(Account account, double seconds) {
  const std::lock_guard<std::mutex> guard(books.lock);
  books.seconds[account] += seconds;
}

void note_stall(double seconds) {
  const std::lock_guard<std::mutex> guard(books.lock);
  books.stalled += seconds;
}

void trace(int label, double begin, double end) {
  if (!books.most_events) return;
  const std::lock_guard<std::mutex> guard(books.lock);
  if (books.events.size() < books.most_events) books.events.push_back({double(label), begin, end});
}

extern "C" int kvstore_hvd_begin(int label, int account, Handle array, void** handle) {
  auto* span = new std::shared_ptr<Span>(new Span{label, account});
  *handle = span;
  return mark(*span, 0, array);
}

extern "C" int kvstore_hvd_end(void* handle, Handle array) {
  const std::unique_ptr<std::shared_ptr<Span>> span(static_cast<std::shared_ptr<Span>*>(handle));
  return mark(*span, 1, array);
}

extern "C" int kvstore_hvd_stamp(Handle array, void** handle) {
  const Stamp stamp = std::make_shared<Moment>();
  *handle = new Stamp(stamp);
  return when_ready(array, [stamp] {
    const std::lock_guard<std::mutex> guard(books.lock);
    *stamp = {now(), books.stalled};
  });
}

extern "C" void kvstore_hvd_read_stamp(void* handle, Moment* moment) {
  const std::lock_guard<std::mutex> guard(books.lock);
  *moment = **static_cast<Stamp*>(handle);
}

extern "C" void kvstore_hvd_drop_stamp(void* handle) { delete static_cast<Stamp*>(handle); }

extern "C" void kvstore_hvd_charge(int account, double begin, double end) {
  charge(Account(account), end - begin);
  trace(account, begin, end);
}

extern "C" void kvstore_hvd_seconds(double* seconds) {
  const std::lock_guard<std::mutex> guard(books.lock);
  std::copy_n(books.seconds, kAccounts, seconds);
}

extern "C" void kvstore_hvd_trace(int most_events) { books.most_events = most_events; }

// `events` must have room for the most that there may be.
extern "C" int kvstore_hvd_take_events(void* events) {
  const std::lock_guard<std::mutex> guard(books.lock);
  const std::vector<Event> taken = std::move(books.events);
  books.events.clear();
  std::copy(taken.begin(), taken.end(), static_cast<Event*>(events));
  return taken.size();
}
