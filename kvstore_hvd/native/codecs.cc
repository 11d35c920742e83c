// Encodes and decodes a flat buffer in one pass each. MXNet's operators take a dozen passes, which
// on a CPU cost more than the bytes that they save. reduce/codecs/ has the same arithmetic in
// operators, and the two give the same bits.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numeric>
#include <type_traits>

#include "engine.h"
#include "vectors.h"

namespace {

// Elements of a message whose temporaries fit in the first-level cache.
constexpr int64_t kBlock = 2048;

// Mirrored in codecs.py. plans/digits.py says what these mean, and how the messages are laid out.
struct Digits {
  int64_t base, rows, columns, planes;
  float bounds[2], levels[3], largest_residual;

  INLINE int digit(float value) const { return (value > bounds[0]) + (value > bounds[1]); }
};

// `state` is the bound on the sum for fp16, and the residual for a quantizer.
struct Buffers {
  void *flat, *state, *message, *sums;
  int64_t length, parts, ranks;
  Digits digits;
};

// What one call of a loop covers, of the `count` elements that it has in each part.
struct Block {
  int64_t part, start, size;
};

template <typename Target, typename Source>
INLINE Target cast(Source value) {
  if constexpr (std::is_same_v<Source, Half>) {
    return to_float(value);
  } else if constexpr (std::is_same_v<Target, Half>) {
    return to_half(value);
  } else {
    return value;
  }
}

// Writes the buffer's norm to `state`. MXNet's operators for it ask for its scratch space, and so
// wait for every convolution of the backward pass: no sum could start before that has ended.
template <typename Value>
struct Norm : Buffers {
  static constexpr int64_t count = 1;  // one thread adds, so that the order is fixed

  explicit Norm(const Buffers& buffers) : Buffers(buffers) {}

  INLINE static void run(Norm own, Block) {
    constexpr int kLanes = 256;
    Value squares[kLanes] = {};
    for (int64_t first = 0; first < own.length; first += kLanes) {
      const Value* values = static_cast<Value*>(own.flat) + first;
      const int64_t size = std::min<int64_t>(kLanes, own.length - first);
      for (int64_t i = 0; i < size; ++i) squares[i] += values[i] * values[i];
    }
    const Value total = std::accumulate(squares, squares + kLanes, Value{});
    *static_cast<Value*>(own.state) = std::sqrt(total);
  }
};

// Between a buffer and its float16 message, which is scaled by a power of two.
template <typename Value, bool kEncodes>
struct Fp16 {
  explicit Fp16(const Buffers& buffers)
      : flat(static_cast<Value*>(buffers.flat)),
        message(static_cast<Half*>(buffers.message)),
        count(buffers.length) {
    const Value bound = *static_cast<Value*>(buffers.state);
    const Value exponent = 15 - std::clamp<Value>(std::ceil(std::log2(bound)), -60, 70);
    scale = std::exp2(kEncodes ? exponent : -exponent);
  }

  INLINE static void run(Fp16 own, Block block) {
    for (int64_t i = block.start; i < block.start + block.size; ++i) {
      if constexpr (kEncodes) {
        own.message[i] = to_half(own.flat[i] * own.scale);
      } else {
        own.flat[i] = to_float(own.message[i]) * own.scale;
      }
    }
  }

  Value *flat, scale;
  Half* message;
  int64_t count;
};

// Writes to `flat` the sum of the ranks' parts, which lie end to end in the message.
struct AddHalves : Buffers {
  explicit AddHalves(const Buffers& buffers) : Buffers(buffers), count(length) {}

  INLINE static void run(AddHalves own, Block block) {
    float total[kBlock] = {};
    for (int64_t rank = 0; rank < own.ranks; ++rank) {
      const Half* part = static_cast<Half*>(own.message) + rank * own.count + block.start;
      for (int64_t i = 0; i < block.size; ++i) total[i] += to_float(part[i]);
    }
    Half* sum = static_cast<Half*>(own.flat) + block.start;
    for (int64_t i = 0; i < block.size; ++i) sum[i] = to_half(total[i]);
  }

  int64_t count;
};

// The messages or the tallies of several parts or ranks, end to end.
struct Messages : Digits {
  Messages(const Buffers& buffers, bool are_tallies)
      : Digits(buffers.digits),
        bytes(static_cast<uint8_t*>(buffers.message)),
        sums(static_cast<float*>(buffers.sums)),
        ranks(buffers.ranks),
        fold(columns / 8),
        stride((are_tallies ? planes * rows * fold : columns) + 1) {}

  INLINE uint8_t* finite(int64_t index) const { return bytes + (index + 1) * stride - 1; }

  bool all_finite() const {
    for (int64_t rank = 0; rank < ranks; ++rank) {
      if (!*finite(rank)) return false;
    }
    return true;
  }

  // The levels of one row, from the column `start` on, summed in the order of the ranks.
  INLINE void add(int64_t row, int64_t start, int64_t size, float* total) const {
    const float low = levels[0], middle = levels[1], high = levels[2];
    int32_t place = 1;
    for (int64_t earlier = 0; earlier < row; ++earlier) place *= base;
    // Vectors cannot divide. For a byte, a product with these and a shift do so exactly.
    const int32_t radix = base, by_place = 65536 / place + 1, by_next = 65536 / (place * radix) + 1;
    std::fill_n(total, size, 0.f);
    for (int64_t rank = 0; rank < ranks; ++rank) {
      const uint8_t* from = bytes + rank * stride + start;
      for (int64_t i = 0; i < size; ++i) {
        const int32_t digit = (from[i] * by_place >> 16) - (from[i] * by_next >> 16) * radix;
        total[i] += digit > 1 ? high : digit > 0 ? middle : low;
      }
    }
  }

  uint8_t* bytes;
  const float* sums;
  int64_t ranks, fold, stride;
};

// Messages, and the buffer and the residual that they stand for.
template <typename Value>
struct Quantized : Messages {
  Quantized(const Buffers& buffers, bool are_tallies)
      : Messages(buffers, are_tallies),
        flat(static_cast<Value*>(buffers.flat)),
        residual(static_cast<float*>(buffers.state)),
        length(buffers.length) {}

  INLINE float unsent(int64_t index) const { return residual[index] + cast<float>(flat[index]); }

  // Replaces some gradients with their `total`, and keeps what this rank has not sent of them.
  INLINE void settle(int64_t first, int64_t size, const float* total, bool is_finite) const {
    size = std::min(size, length - first);
    if (!is_finite) {
      std::fill_n(flat + first, size, cast<Value>(std::numeric_limits<float>::quiet_NaN()));
      return;
    }
    const float low = levels[0], middle = levels[1], high = levels[2], largest = largest_residual;
#pragma GCC ivdep
    for (int64_t i = 0; i < size; ++i) {
      const float value = unsent(first + i);
      const int sent = digit(value);
      const float rest = value - (sent > 1 ? high : sent > 0 ? middle : low);
      residual[first + i] = std::min(std::max(rest, -largest), largest);
      flat[first + i] = cast<Value>(total[i]);
    }
  }

  Value* flat;
  float* residual;
  int64_t length;
};

// Leaves the residual alone, since another rank's values may turn out not to be finite.
template <typename Value>
struct Quantize : Quantized<Value> {
  explicit Quantize(const Buffers& buffers) : Quantized<Value>(buffers, false) {
    for (int64_t part = 0; part < buffers.parts; ++part) *this->finite(part) = 1;
  }

  INLINE static void run(Quantize own, Block block) {
    int32_t bytes[kBlock] = {}, spoilt = 0, place = 1;
    for (int64_t row = 0; row < own.rows; ++row, place *= own.base) {
      const int64_t first = (block.part * own.rows + row) * own.columns + block.start;
      const int64_t size = std::min(block.size, own.length - first);
      for (int64_t i = 0; i < size; ++i) {
        const float value = own.unsent(first + i);
        bytes[i] += own.digit(value) * place;
        spoilt |= !(std::abs(value) <= std::numeric_limits<float>::max());
      }
    }
    std::copy_n(bytes, block.size, own.bytes + block.part * own.stride + block.start);
    if (spoilt) __atomic_store_n(own.finite(block.part), 0, __ATOMIC_RELAXED);
  }

  int64_t count = this->columns;
};

// Ends a sum from all ranks' messages for the whole buffer.
template <typename Value>
struct AddMessages : Quantized<Value> {
  explicit AddMessages(const Buffers& buffers) : Quantized<Value>(buffers, false) {}

  INLINE static void run(AddMessages own, Block block) {
    for (int64_t row = 0; row < own.rows; ++row) {
      float total[kBlock];
      own.add(row, block.start, block.size, total);
      own.settle(row * own.columns + block.start, block.size, total, own.is_finite);
    }
  }

  int64_t count = this->columns;
  bool is_finite = this->all_finite();
};

// Writes to `flat` the tally of all ranks' messages for one part. Each step of a binary search
// among the sums gives one plane.
struct Tally : Messages {
  explicit Tally(const Buffers& buffers)
      : Messages(buffers, false), tally(static_cast<uint8_t*>(buffers.flat)) {
    std::fill_n(tally, buffers.length, 0);
    tally[buffers.length - 1] = all_finite();
  }

  INLINE static void run(Tally own, Block block) {
    for (int64_t row = 0; row < own.rows; ++row) {
      for (int bit = 0; bit < 8; ++bit) {
        float total[kBlock];
        int32_t positions[kBlock];
        own.add(row, bit * own.fold + block.start, block.size, total);
        std::fill_n(positions, block.size, 0);
        for (int plane = own.planes - 1; plane >= 0; --plane) {
          uint8_t* bytes = own.tally + (plane * own.rows + row) * own.fold + block.start;
#pragma GCC ivdep
          for (int64_t i = 0; i < block.size; ++i) {
            const int32_t is_above = own.sums[positions[i] + (1 << plane)] <= total[i];
            positions[i] += is_above << plane;
            bytes[i] |= is_above << bit;
          }
        }
      }
    }
  }

  uint8_t* tally;
  int64_t count = fold;
};

// Ends a sum from the tallies of all parts.
template <typename Value>
struct ReadTallies : Quantized<Value> {
  explicit ReadTallies(const Buffers& buffers) : Quantized<Value>(buffers, true) {}

  INLINE static void run(ReadTallies own, Block block) {
    const uint8_t* tally = own.bytes + block.part * own.stride + block.start;
    for (int64_t row = 0; row < own.rows; ++row) {
      for (int bit = 0; bit < 8; ++bit) {
        float total[kBlock];
        int32_t positions[kBlock];
        std::fill_n(positions, block.size, 0);
        for (int plane = 0; plane < own.planes; ++plane) {
          const uint8_t* bytes = tally + (plane * own.rows + row) * own.fold;
          for (int64_t i = 0; i < block.size; ++i) positions[i] |= (bytes[i] >> bit & 1) << plane;
        }
        for (int64_t i = 0; i < block.size; ++i) total[i] = own.sums[positions[i]];
        const int64_t first = (block.part * own.rows + row) * own.columns + bit * own.fold;
        own.settle(first + block.start, block.size, total, own.is_finite);
      }
    }
  }

  int64_t count = this->fold;
  bool is_finite = this->all_finite();
};

// Runs a loop over the `count` elements of each part of a message, on the rank's threads.
template <typename Loop>
class Pass : public Task {
 public:
  explicit Pass(const Buffers& handles) : handles_(handles) {
    for (Handle* array : arrays_of(handles_)) *array = use(*array);
  }

 private:
  static std::array<void**, 4> arrays_of(Buffers& buffers) {
    return {&buffers.flat, &buffers.state, &buffers.message, &buffers.sums};
  }

  void run() override {
    Buffers buffers = handles_;
    for (void** array : arrays_of(buffers)) *array = values_of<void>(*array);
    const Loop loop(buffers);
#pragma omp parallel for collapse(2) if (buffers.parts * loop.count > 8 * kBlock)
    for (int64_t part = 0; part < buffers.parts; ++part) {
      for (int64_t start = 0; start < loop.count; start += kBlock) {
        run_widest<Loop>(loop, Block{part, start, std::min(kBlock, loop.count - start)});
      }
    }
  }

  Buffers handles_;
};

// Mirrored in codecs.py.
enum Kind {
  kNorm, kEncodeFp16, kDecodeFp16, kAddHalves, kQuantize, kTally, kAddMessages, kReadTallies
};

template <typename Value>
Task* make_pass(int kind, const Buffers& handles) {
  if constexpr (!std::is_same_v<Value, Half>) {
    if (kind == kNorm) return new Pass<Norm<Value>>(handles);
    if (kind == kEncodeFp16) return new Pass<Fp16<Value, true>>(handles);
    if (kind == kDecodeFp16) return new Pass<Fp16<Value, false>>(handles);
  }
  if (kind == kAddHalves) return new Pass<AddHalves>(handles);
  if (kind == kQuantize) return new Pass<Quantize<Value>>(handles);
  if (kind == kTally) return new Pass<Tally>(handles);
  if (kind == kAddMessages) return new Pass<AddMessages<Value>>(handles);
  return new Pass<ReadTallies<Value>>(handles);
}

}  // namespace

// `width` is that of the flat buffer's floats, in bytes. The fp16 codec takes 4 or 8.
extern "C" int kvstore_hvd_codec(int device, int kind, int width, const void* handles) {
  auto make = make_pass<float>;
  if (width != 4) make = width == 2 ? make_pass<Half> : make_pass<double>;
  return make(kind, *static_cast<const Buffers*>(handles))->push(device, "kvstore_hvd_codec");
}
