// Decides when the next sharded weights may take memory.
//
// All the loads of a pass are queued before its operators. If each ran at once, the whole model
// would be in memory. So a load waits until earlier weights have been freed. But the order of the
// loads is only a guess at the order of the operators, and those may need more weights at once than
// there is room for. A load therefore also goes ahead when MXNet's engine has nothing else to do.
// A wrong guess then costs memory, and never a hang.

#pragma once

#include <condition_variable>
#include <fstream>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "chunk.h"
#include "clock.h"
#include "engine.h"
#include "pool.h"

class Room : public std::enable_shared_from_this<Room> {
 public:
  // Returns once `bytes` more may be taken.
  void await(int64_t bytes, Device device) {
    std::unique_lock<std::mutex> guard(lock_);
    const int64_t share = std::max(kLeastShare, bytes);
    int naps = 0;
    while (used_ > share && !is_idle_) {
      // The engine's calm means nothing while its work is still being queued, or while a sum that
      // will free memory makes progress. Horovod shows none, so its sums get longer.
      naps = queuing_thread_ && is_asleep(queuing_thread_) ? naps + 1 : 0;
      const double calm = now() - last_progress_;
      const bool is_summing = (sums_ && calm < 0.1) || (transfers_ && calm < 2);
      is_asking_ = (!queuing_thread_ || naps > 3) && !is_summing;
      if (is_asking_ && !is_probing_) {
        is_probing_ = true;
        probe(device, 0);
      }
      changed_.wait_for(guard, std::chrono::milliseconds(2));
    }
    is_idle_ = is_asking_ = false;
    // The pool keeps enough for the largest weight and its gradient, beside a few smaller ones.
    limit_ = std::max(limit_, 2 * share + std::min(share, 4 * kLeastShare));
  }

  Pool::Block take(int64_t bytes, bool on_host) {
    const std::lock_guard<std::mutex> guard(lock_);
    const Pool::Block block = on_host ? pool_.take(bytes, limit_) : Pool::Block();
    used_ += bytes, peak_ = std::max(peak_, used_);
    return block;
  }

  void give_back(Pool::Block block, int64_t bytes) {
    const std::lock_guard<std::mutex> guard(lock_);
    pool_.give_back(block, limit_);
    used_ -= bytes, is_idle_ = false;
    changed_.notify_all();
  }

  // The system's number of the thread that is queuing a pass, or 0.
  void set_queuing_thread(int thread) {
    const std::lock_guard<std::mutex> guard(lock_);
    queuing_thread_ = thread, is_idle_ = is_asking_ = false;
  }

  // Called with 1 as a sum begins, with 0 as it goes on, and with -1 as it ends.
  void note_sum(int change) {
    const std::lock_guard<std::mutex> guard(lock_);
    sums_ += change, last_progress_ = now(), is_idle_ = is_asking_ = false;
  }

  // Called with 1 as a gradient goes to Horovod, and with -1 once it is summed.
  void note_transfer(int change) {
    const std::lock_guard<std::mutex> guard(lock_);
    transfers_ += change, last_progress_ = now(), is_idle_ = is_asking_ = false;
  }

  // The most bytes that have been in use since the last call.
  int64_t take_peak() {
    const std::lock_guard<std::mutex> guard(lock_);
    return std::exchange(peak_, used_);
  }

 private:
  static constexpr int64_t kLeastShare = 16 << 20;

  // A probe queues itself again and again on the operators' thread. It comes back within
  // microseconds only if no operator has run in between.
  struct Probe {
    std::shared_ptr<Room> room;
    Device device;
    int quick_laps;
    double queued;
  };

  void probe(Device device, int quick_laps) {
    const auto run = [](void*, void* own) {
      const Probe& lap = *static_cast<Probe*>(own);
      const int quick_laps = now() - lap.queued < 20e-6 ? lap.quick_laps + 1 : 0;
      Room& room = *lap.room;
      const std::lock_guard<std::mutex> guard(room.lock_);
      if (room.is_asking_ && quick_laps < 16) return room.probe(lap.device, quick_laps);
      room.is_idle_ = room.is_asking_, room.is_probing_ = false;
      room.changed_.notify_all();
    };
    engine.push(run, new Probe{shared_from_this(), device, quick_laps, now()},
                [](void* own) { delete static_cast<Probe*>(own); }, &device.type, nullptr, 0,
                nullptr, 0, nullptr, 0, "kvstore_hvd_probe");
  }

  // An operator whose output has no fixed shape makes MXNet wait in the midst of queuing a pass.
  static bool is_asleep(int thread) {
    std::string status;
    std::getline(std::ifstream("/proc/self/task/" + std::to_string(thread) + "/stat"), status);
    const size_t name_end = status.rfind(')');
    return name_end == std::string::npos || status[name_end + 2] == 'S';
  }

  std::mutex lock_;
  std::condition_variable changed_;
  Pool pool_;
  int64_t used_ = 0, peak_ = 0, limit_ = 0;
  int queuing_thread_ = 0, sums_ = 0, transfers_ = 0;
  double last_progress_ = 0;
  bool is_asking_ = false, is_probing_ = false, is_idle_ = false;
};
