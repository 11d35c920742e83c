// Sums a few numbers over a group's ranks, from inside an operator.

#pragma once

#include <algorithm>
#include <cstring>
#include <optional>
#include <vector>

#include "team.h"

class Exchange {
 public:
  // Mirrored in batch_norm.py.
  enum Outcome { kSummed, kDisagreed, kFailed };
  using Callback = int(double* numbers, int64_t count, uint32_t signature);

  // The ranks are all on a team's board, or else reached by a callback.
  Exchange(std::optional<Team> team, Callback* callback) : team_(team), callback_(callback) {}

  // A forked child is no rank.
  bool is_own() const { return getpid() == process_; }

  uint64_t begun() const { return begun_; }

  // Every rank gets the same bits, or else learns that the signatures differ.
  int sum(std::vector<double>& numbers, uint32_t signature) {
    const double start = now();
    const int outcome = meet_and_sum(numbers, signature);
    note_stall(now() - start);
    return outcome;
  }

 private:
  static constexpr size_t kMostAtOnce = kPortion / 2;

  int meet_and_sum(std::vector<double>& numbers, uint32_t signature) {
    const uint64_t number = ++begun_;
    if (!team_) return callback_(numbers.data(), numbers.size(), signature);
    try {
      // With its number, an exchange cannot be taken for one that a rank has already given up.
      for (size_t start = 0; start < numbers.size(); start += kMostAtOnce) {
        const size_t count = std::min(kMostAtOnce, numbers.size() - start);
        sum_on_board(&numbers[start], count, number << 32 | signature);
      }
    } catch (const std::runtime_error&) {
      return kDisagreed;
    }
    return kSummed;
  }

  void sum_on_board(double* numbers, size_t count, uint64_t signature) const {
    std::vector<double> table(team_->size * count);
    const auto keep = [&](int64_t rank, const void* message) {
      std::memcpy(&table[rank * count], message, count * sizeof(double));
    };
    const auto tell = [&](int64_t rank, float* message) {
      if (message) std::memcpy(message, numbers, count * sizeof(double));
      keep(rank, numbers);
    };
    charge(kWaiting, team_->share_out(1, signature, tell, keep));
    std::fill_n(numbers, count, 0);
    for (int rank = 0; rank < team_->size; ++rank) {
      for (size_t i = 0; i < count; ++i) numbers[i] += table[rank * count + i];
    }
  }

  const std::optional<Team> team_;
  Callback* const callback_;
  const pid_t process_ = getpid();
  std::atomic<uint64_t> begun_ = 0;
};
