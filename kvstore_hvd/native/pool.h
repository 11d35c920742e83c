// Memory for whole weights that come and go many times in a step.
//
// Fresh pages cost more to fault in than to fill, so freed blocks are used again. malloc would do
// that too, but keeps a heap for each thread, and so holds several times what is ever in use.

#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <list>
#include <stdexcept>

class Pool {
 public:
  struct Block {
    char* values = nullptr;
    int64_t bytes = 0;
  };

  ~Pool() { shrink_to(0); }

  // Free blocks go back to the system for as long as the pool would hold more than `limit`.
  Block take(int64_t wanted, int64_t limit) {
    const int64_t bytes = (wanted / kUnit + 1) * kUnit;
    if (wanted < kUnit) return checked(std::aligned_alloc(64, (wanted / 64 + 1) * 64), 0);
    auto best = free_.end();
    for (auto block = free_.begin(); block != free_.end(); ++block) {
      const bool fits = block->bytes >= bytes && block->bytes < 2 * bytes;
      if (fits && (best == free_.end() || block->bytes <= best->bytes)) best = block;
    }
    if (best != free_.end()) {
      const Block found = *best;
      free_.erase(best);
      return found;
    }
    shrink_to(limit - bytes);
    void* values = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    const Block made = checked(values == MAP_FAILED ? nullptr : values, bytes);
    madvise(values, bytes, MADV_HUGEPAGE);
    held_ += bytes;
    return made;
  }

  void give_back(Block block, int64_t limit) {
    if (!block.bytes) return std::free(block.values);
    free_.push_back(block);
    shrink_to(limit);
  }

 private:
  static constexpr int64_t kUnit = 64 << 10;  // anything smaller is left to malloc

  static Block checked(void* values, int64_t bytes) {
    if (!values) throw std::runtime_error("kvstore_hvd has no memory left for a sharded weight.");
    return {static_cast<char*>(values), bytes};
  }

  void shrink_to(int64_t limit) {
    for (; held_ > limit && !free_.empty(); free_.pop_front()) {
      munmap(free_.front().values, free_.front().bytes);
      held_ -= free_.front().bytes;
    }
  }

  std::list<Block> free_;  // the oldest first
  int64_t held_ = 0;       // in use or free
};
