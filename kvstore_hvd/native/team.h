// Keeps the ranks of one host in step during a pass, through a board in their shared memory.

#pragma once

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <cstdint>
#include <mutex>
#include <stdexcept>

#include "clock.h"

// In each round of a pass a rank handles one portion of the elements, and has at most one float
// for each to tell the others. A block is the part of a tensor that stays in the fastest cache.
constexpr int64_t kPortion = 1 << 17, kBlock = 1 << 11;

// One rank's part of the board.
struct BoardRow {
  // A rank reads the others' messages a round late, so that it seldom waits. By the time it writes
  // round r, they have therefore read round r - 4.
  static constexpr int kDepth = 4;

  alignas(128) std::atomic<uint32_t> stage, sleepers;  // every rank goes through the same stages
  std::atomic<uint64_t> signature;
  uint64_t queued, begun;  // counts of passes, which only this rank uses
  alignas(128) float messages[kDepth][kPortion + 2 * kBlock];
};

class Team {
 public:
  // Without a board, a rank is alone. `crowded` says that the host has more ranks than cores.
  Team(BoardRow* board, int rank, int size, bool crowded)
      : rank(rank), size(size), board_(board), crowded_(crowded) {}

  const int rank, size;

  // Numbers a pass as it is queued.
  uint64_t next_number() const {
    const std::lock_guard<std::mutex> guard(counting());
    return size == 1 ? 0 : board_[rank].queued++;
  }

  // MXNet skips a pass whose input has failed. This rank then goes through the stages of a pass on
  // which the ranks disagree, so that the others skip it too, and do not wait for ever.
  void give_up_before(uint64_t number, bool begins) const {
    if (size == 1) return;
    const std::lock_guard<std::mutex> guard(counting());
    BoardRow& own = board_[rank];
    for (; own.begun < number; ++own.begun) {
      own.signature = 0;
      post(own.stage + 2);
    }
    own.begun += begins;
  }

  // Each portion is made by one rank, by `make(portion, messages)`, and then taken in by each of
  // the others, by `take(portion, messages)`. No rank starts before all are here, and none leaves
  // before all portions have been made. Returns the seconds until all were here.
  template <typename Make, typename Take>
  double share_out(int64_t rounds, uint64_t signature, Make make, Take take) const {
    if (size == 1) {
      for (int64_t round = 0; round < rounds; ++round) make(round, nullptr);
      return 0;
    }
    const double start = now();
    const uint32_t arrived = board_[rank].stage + 1;
    board_[rank].signature = signature;
    post(arrived);
    bool agreed = true;
    for (int other = 0; other < size; ++other) {
      await(other, arrived);
      agreed &= board_[other].signature == signature;
    }
    const double waited = now() - start;
    for (int64_t round = 0; round <= rounds; ++round) {
      if (round < rounds) {
        if (agreed) make(round * size + rank, board_[rank].messages[round % BoardRow::kDepth]);
        post(arrived + 1 + round);
      }
      if (!agreed) {
        throw std::runtime_error(
            "kvstore_hvd: This step was skipped, since another rank's computation has failed.");
      }
      for (int step = 1; round > 0 && step < size; ++step) {
        const int other = (rank + step) % size;
        await(other, arrived + round);
        take((round - 1) * size + other, board_[other].messages[(round - 1) % BoardRow::kDepth]);
      }
    }
    return waited;
  }

 private:
  static std::mutex& counting() {
    static std::mutex lock;
    return lock;
  }

  void post(uint32_t stage) const {
    BoardRow& own = board_[rank];
    own.stage = stage;
    if (own.sleepers) syscall(SYS_futex, &own.stage, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }

  // Waking a thread costs more than most waits last, so with a core of its own a rank spins a little.
  // At first it does not even yield, which would cost it a time slice if another process is there.
  void await(int other, uint32_t stage) const {
    BoardRow& row = board_[other];
    const double start = now();
    for (uint32_t seen; int32_t((seen = row.stage) - stage) < 0;) {
      if (const double waited = now() - start; !crowded_ && waited < 500e-6) {
        if (waited > 150e-6) sched_yield();
      } else {
        ++row.sleepers;
        syscall(SYS_futex, &row.stage, FUTEX_WAIT, seen, nullptr, nullptr, 0);
        --row.sleepers;
      }
    }
  }

  BoardRow* const board_;
  const bool crowded_;
};
