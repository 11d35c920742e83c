// Work on many arrays in one call, where an operator for each would cost more than its bytes.

#include <cstdint>
#include <cstring>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "checksum.h"
#include "chunk.h"
#include "engine.h"

Mxnet engine;

namespace {

// Mirrored in packing.py. A null source stands for zeros.
struct Copy {
  Handle source, target;
  int64_t source_offset, target_offset, bytes;
};

class Copies : public Task {
 public:
  Copies(const Copy* copies, int count) : copies_(copies, copies + count) {
    for (Copy& copy : copies_) copy.source = use(copy.source), copy.target = use(copy.target);
  }

 private:
  void run() override {
    for (const Copy& copy : copies_) {
      char* target = values_of<char>(copy.target) + copy.target_offset;
      if (copy.source) {
        std::memcpy(target, values_of<char>(copy.source) + copy.source_offset, copy.bytes);
      } else {
        std::memset(target, 0, copy.bytes);
      }
    }
  }

  std::vector<Copy> copies_;
};

// A copy that is written past the caches. The target must be a whole array, which MXNet aligns.
class ColdCopy : public Task {
 public:
  ColdCopy(Handle source, Handle target, int64_t bytes)
      : source_(use(source)), target_(use(target)), bytes_(bytes) {}

 private:
  void run() override {
    const char* source = values_of<char>(source_);
    char* target = values_of<char>(target_);
    int64_t done = 0;
#ifdef __SSE2__
#pragma GCC unroll 4
    for (const int64_t whole = bytes_ / 16 * 16; done < whole; done += 16) {
      const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(source + done));
      _mm_stream_si128(reinterpret_cast<__m128i*>(target + done), bytes);
    }
    _mm_sfence();
#endif
    std::memcpy(target + done, source + done, bytes_ - done);
  }

  const Handle source_, target_;
  const int64_t bytes_;
};

class Checksum : public Task {
 public:
  Checksum(Handle array, int64_t bytes, Handle total)
      : array_(use(array)), total_(use(total)), bytes_(bytes) {}

 private:
  void run() override {
    run_widest<AddChecksum>(values_of<const char>(array_), bytes_, values_of<uint64_t>(total_));
  }

  const Handle array_, total_;
  const int64_t bytes_;
};

}  // namespace

extern "C" void kvstore_hvd_connect(const Mxnet* functions) { engine = *functions; }

extern "C" int kvstore_hvd_copy(int device, const void* copies, int count, int is_urgent) {
  Task* task = new Copies(static_cast<const Copy*>(copies), count);
  return task->queue(task, device, "kvstore_hvd_copy", is_urgent);
}

extern "C" int kvstore_hvd_cold_copy(int device, Handle source, Handle target, int64_t bytes) {
  return (new ColdCopy(source, target, bytes))->push(device, "kvstore_hvd_cold_copy");
}

extern "C" int kvstore_hvd_checksum(Handle array, int64_t bytes, Handle total) {
  return (new Checksum(array, bytes, total))->push(0, "kvstore_hvd_checksum");
}

// For a dense array. It is 0 in a build of MXNet whose chunks we cannot read.
extern "C" int kvstore_hvd_count_writes(Handle array) try {
  return static_cast<int>(writes_to(*static_cast<Chunk*>(chunk_of(array))));
} catch (const std::runtime_error&) {
  return 0;
}

// How many of these weights have a gradient that no update has used.
extern "C" int kvstore_hvd_count_fresh(const Handle* weights, int count) {
  int total = 0;
  for (int index = 0, fresh = 0; index < count; ++index) {
    engine.is_fresh(weights[index], &fresh);
    total += fresh;
  }
  return total;
}

extern "C" void kvstore_hvd_mark_stale(const Handle* weights, int count) {
  for (int index = 0; index < count; ++index) engine.set_fresh(weights[index], 0);
}
