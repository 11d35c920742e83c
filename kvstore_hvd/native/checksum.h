// A checksum that takes no longer than reading the memory does.

#pragma once

#include <cstdint>
#include <cstring>

#include "vectors.h"

// Each word is mixed with its place, so that a move or two opposite changes do not cancel out.
struct AddChecksum {
  INLINE static uint32_t mix(uint32_t word, uint32_t place) {
    const uint32_t spread = (word + place * 0x9E3779B9u) * 0x85EBCA6Bu;
    return (spread ^ spread >> 15) * 0xC2B2AE35u;
  }

  INLINE static void run(const char* bytes, int64_t count, uint64_t* checksum) {
    uint64_t total = 0;
    const int64_t words = count / 4;
    for (int64_t place = 0; place < words; ++place) {
      uint32_t word;
      std::memcpy(&word, bytes + 4 * place, 4);
      total += mix(word, place);
    }
    uint32_t rest = 0;
    std::memcpy(&rest, bytes + 4 * words, count % 4);
    *checksum += total + mix(rest, words);
  }
};
