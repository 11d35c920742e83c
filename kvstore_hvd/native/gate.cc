// Lets a few buckets at a time go to Horovod, and of those that wait, the most urgent first.

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "engine.h"

namespace {

// The layout of MXNet's CallbackOnComplete, and of its CallbackOnStart.
struct Callback {
  void (*function)(void* engine, void* operation, const void* error);
  void *engine, *operation;

  void operator()() const { function(engine, operation, nullptr); }
};

class Gate {
 public:
  explicit Gate(int64_t window) : window_(window) {}

  void arrive(int urgency, int64_t bytes, Callback go) {
    std::unique_lock<std::mutex> guard(lock_);
    waiting_[urgency] = {bytes, go};
    admit(guard);
  }

  void leave(int64_t bytes) {
    std::unique_lock<std::mutex> guard(lock_);
    bytes_ -= bytes, --count_;
    admit(guard);
  }

 private:
  // However large they are, a second bucket waits in Horovod while the first travels.
  void admit(std::unique_lock<std::mutex>& guard) {
    std::vector<Callback> admitted;
    for (; !waiting_.empty(); waiting_.erase(waiting_.begin())) {
      const auto& [bytes, go] = waiting_.begin()->second;
      if (count_ > 1 && bytes_ + bytes > window_) break;
      bytes_ += bytes, ++count_;
      admitted.push_back(go);
    }
    guard.unlock();
    for (const Callback& go : admitted) go();
  }

  const int64_t window_;
  std::mutex lock_;
  std::map<int, std::pair<int64_t, Callback>, std::greater<int>> waiting_;
  int64_t bytes_ = 0, count_ = 0;  // of those that have been admitted, and have not left
};

// One bucket's way through a gate. MXNet skips a task whose input has failed, but still releases
// it, so a bucket leaves when the last task lets go of its ticket.
struct Ticket {
  std::shared_ptr<Gate> gate;
  int urgency;
  int64_t bytes;
  bool has_arrived = false;

  ~Ticket() {
    if (has_arrived) gate->leave(bytes);
  }
};

using SharedTicket = std::shared_ptr<Ticket>;

void arrive(void*, void* on_complete, void* own) {
  const SharedTicket ticket = *static_cast<SharedTicket*>(own);  // completing releases `own`
  ticket->has_arrived = true;
  ticket->gate->arrive(ticket->urgency, ticket->bytes, *static_cast<Callback*>(on_complete));
}

void start_and_arrive(void* context, void* on_start, void* on_complete, void* own) {
  (*static_cast<Callback*>(on_start))();
  arrive(context, on_complete, own);
}

void release(void* own) { delete static_cast<SharedTicket*>(own); }

constexpr int kCpu[] = {1, 0}, kPrioritized = 3;

}  // namespace

extern "C" void kvstore_hvd_make_gate(int64_t window, void** gate) {
  *gate = new std::shared_ptr<Gate>(new Gate(window));
}

extern "C" void kvstore_hvd_drop_gate(void* gate) {
  delete static_cast<std::shared_ptr<Gate>*>(gate);
}

// What is queued on the array next waits for its turn. MXNet 2.0's tasks are `told_of_start`.
extern "C" int kvstore_hvd_enter(void* gate, int urgency, int64_t bytes, Handle array,
                                 int told_of_start, void** handle) {
  const SharedTicket ticket(new Ticket{*static_cast<std::shared_ptr<Gate>*>(gate), urgency, bytes});
  *handle = new SharedTicket(ticket);
  void* run = reinterpret_cast<void*>(arrive);
  if (told_of_start) run = reinterpret_cast<void*>(start_and_arrive);
  return engine.push_async(run, new SharedTicket(ticket), release, kCpu, nullptr, 0, &array, 1,
                           &kPrioritized, 0, "kvstore_hvd_enter", false);
}

// The array's turn ends with what has been queued on it so far.
extern "C" int kvstore_hvd_leave(void* handle, Handle array) {
  return engine.push([](void*, void*) {}, handle, release, kCpu, &array, 1, nullptr, 0,
                     &kPrioritized, 0, "kvstore_hvd_leave");
}
