// Where a rank's time goes. Work is asynchronous, so only the engine's threads can tell.

#pragma once

#include <chrono>

// Mirrored in clock.py.
enum Account { kWaiting, kSums, kUpdates, kAccounts };

// The clock of Python's time.monotonic().
inline double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void charge(Account account, double seconds);

// An operator has held up the engine for so long, to meet the other ranks.
void note_stall(double seconds);

// Keeps an event for the trace, if there is one. The first labels are those of the accounts.
void trace(int label, double begin, double end);
