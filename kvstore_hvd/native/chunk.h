// The leading members of an NDArray's chunk, which are alike in every version of MXNet.

#pragma once

#include <cstdint>
#include <memory>
#include <stdexcept>

struct Device {
  int type, id;
};

struct Chunk {
  char* values;
  int64_t bytes;
  Device device;
};

// The place of the later members depends on the build, but their order does not:
//
//     description (2 words) | engine's variable | flags | an empty vector (3 words) | the device
inline uint64_t* flags_of(Chunk& chunk) {
  uint64_t* const words = reinterpret_cast<uint64_t*>(&chunk);
  for (uint64_t* word = words + 12; word < words + 32; ++word) {
    if (*word == words[2] && !(word[-1] | word[-2] | word[-3]) && word[-5]) return word - 4;
  }
  throw std::runtime_error("kvstore_hvd does not know this build of MXNet.");
}

// While this is set, MXNet allocates the chunk's memory when that is first used.
inline bool& delays_allocation(Chunk& chunk) { return reinterpret_cast<bool*>(flags_of(chunk))[1]; }

// The engine's variable counts the finished writes, in the word after its table of methods.
inline uint64_t writes_to(Chunk& chunk) {
  return reinterpret_cast<const uint64_t*>(flags_of(chunk)[-1])[1];
}

// oneDNN's description of a chunk's memory must not outlive that memory, and MXNet has no call that
// drops one of the plain layout.
inline std::shared_ptr<void>& layout_description(Chunk& chunk) {
  return *reinterpret_cast<std::shared_ptr<void>*>(flags_of(chunk) - 3);
}
