// BatchNorm's passes over a batch, in the layouts that MXNet and oneDNN give it.
//
// Each direction has two: one takes two sums for each channel, and one writes the result. The ranks
// add their sums in between. A thread takes whole channels, so no bit depends on how many there are.

#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "loops.h"

// The values lie as [outer][channels / block][inner][block].
struct Layout {
  int64_t outer, channels, inner, block;

  int64_t count() const { return outer * inner; }  // of each channel
};

// The part of a batch that is handled at once, as rows that fit a vector. The lanes of a row are
// neighbouring channels, or with a block of one neighbouring values of one channel.
template <int kLanes>
struct Strip {
  Layout layout;
  int64_t first, width;  // of its channels

  INLINE int64_t channel(int lane) const { return first + std::min<int64_t>(lane, width - 1); }

  // Calls `row(offset, lanes)`. In all but a few calls the compiler knows the number of lanes.
  template <typename Row>
  INLINE void visit(Row row) const {
    const auto [outer, channels, inner, block] = layout;
    const std::integral_constant<int, kLanes> all;
    int64_t start = first / block * block * inner + first % block;
    for (int64_t sample = 0; sample < outer; ++sample, start += channels * inner) {
      if (block == 1) {
        int64_t place = 0;
        for (; place + kLanes <= inner; place += kLanes) row(start + place, all);
        if (place < inner) row(start + place, int(inner - place));
      } else if (width == kLanes) {
        for (int64_t place = 0; place < inner; ++place) row(start + place * block, all);
      } else {
        for (int64_t place = 0; place < inner; ++place) row(start + place * block, int(width));
      }
    }
  }
};

template <typename Loop, int kLanes, typename... Arguments>
void run_strips_of(Layout layout, Arguments... arguments) {
  constexpr int64_t kWorthThreads = 1 << 15;
  const int64_t step = layout.block == 1 ? 1 : kLanes;
#pragma omp parallel for if (layout.count() * layout.channels > kWorthThreads)
  for (int64_t first = 0; first < layout.channels; first += step) {
    const Strip<kLanes> strip{layout, first, std::min(step, layout.channels - first)};
    run_widest<Loop>(strip, arguments...);
  }
}

// A strip must not cross from one block into the next.
inline bool fits_strips(int64_t block, int64_t channels) {
  return block == channels || (block % 8 == 0 && channels % block == 0);
}

template <typename Loop, typename... Arguments>
void run_strips(Layout layout, Arguments... arguments) {
  if (layout.block % 16 == 0) return run_strips_of<Loop, 16>(layout, arguments...);
  run_strips_of<Loop, 8>(layout, arguments...);
}

template <typename Value>
using Wide = decltype(widen(Value()));

template <typename Value>
INLINE Value narrow(Wide<Value> value) {
  if constexpr (std::is_same_v<Value, Half>) return to_half(value);
  else return value;
}

// With d = x - centre, adds the sums of g and of g * d to `sums`, which has two for each channel.
// Backward, g is the output's gradient, and forward it is d.
template <bool kBackward>
struct SumChannels {
  template <int kLanes, typename Value>
  INLINE static void run(Strip<kLanes> strip, const Value* x, const Value* gradient,
                         const Wide<Value>* centres, double* sums) {
    Wide<Value> centre[kLanes];
    double plain[kLanes] = {}, products[kLanes] = {};
    for (int lane = 0; lane < kLanes; ++lane) centre[lane] = centres[strip.channel(lane)];
    strip.visit([&](int64_t at, auto lanes) __attribute__((always_inline)) {
      const int count = lanes;
#pragma omp simd
      for (int lane = 0; lane < count; ++lane) {
        const double d = widen(x[at + lane]) - centre[lane];
        const double g = kBackward ? widen(gradient[at + lane]) : d;
        plain[lane] += g;
        products[lane] += g * d;
      }
    });
    for (int lane = 0; lane < kLanes; ++lane) {
      sums[2 * strip.channel(lane)] += plain[lane];
      sums[2 * strip.channel(lane) + 1] += products[lane];
    }
  }
};

// For one channel. The output is (x - mean) * slope + offset, and the input's gradient is the
// output's less such a line, times `scale`.
template <typename Real>
struct Line {
  Real mean, slope, offset, scale;
};

template <bool kBackward, bool kAdds>
struct WriteChannels {
  template <int kLanes, typename Value>
  INLINE static void run(Strip<kLanes> strip, const Value* x, const Value* gradient,
                         const Line<Wide<Value>>* lines, Value* result) {
    Wide<Value> mean[kLanes], slope[kLanes], offset[kLanes], scale[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      const auto& line = lines[strip.channel(lane)];
      mean[lane] = line.mean, slope[lane] = line.slope;
      offset[lane] = line.offset, scale[lane] = line.scale;
    }
    strip.visit([&](int64_t at, auto lanes) __attribute__((always_inline)) {
      const int count = lanes;
#pragma omp simd
      for (int lane = 0; lane < count; ++lane) {
        Wide<Value> value = (widen(x[at + lane]) - mean[lane]) * slope[lane] + offset[lane];
        if (kBackward) value = (widen(gradient[at + lane]) - value) * scale[lane];
        if (kAdds) value += widen(result[at + lane]);
        result[at + lane] = narrow<Value>(value);
      }
    });
  }
};
