// An operator's arguments as MXNet passes them, and the memory behind them.
//
// Only the leading members of MXNet's and oneDNN's classes are declared. They are alike in every
// build that has the functions which batch_norm.py looks for, but for the size of a shape.

#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <vector>

#include "chunk.h"
#include "engine.h"
#include "norm_loops.h"

namespace operands {

enum Type { kFloat32, kFloat64, kFloat16 };
enum Request { kNoWrite, kWrite, kWriteInPlace, kAdd };

// A TShape. Its head is followed by room for a few lengths, and a pointer that is used for more.
struct alignas(8) Shape {
  static inline int few;  // which depends on MXNet's version
  int ndim, on_heap;

  const int64_t* words() const { return reinterpret_cast<const int64_t*>(this + 1); }
  const int64_t* dims() const {
    return ndim <= few ? words() : reinterpret_cast<const int64_t*>(words()[few]);
  }

  // The members that follow it in the class that it is part of.
  template <typename Members>
  const Members& next() const {
    return *reinterpret_cast<const Members*>(words() + few + 1);
  }
};

// A TBlob.
struct Blob {
  void* values;
  Shape shape;

  int dtype() const { return shape.next<int>(); }
};

// An NDArray.
struct Array {
  Chunk* chunk;
  void* chunk_count;
  Shape shape;

  struct Rest {
    size_t byte_offset;
    int dtype;
  };
  size_t byte_offset() const { return shape.next<Rest>().byte_offset; }
  int dtype() const { return shape.next<Rest>().dtype; }
};

// A std::vector whose elements have a size that depends on how MXNet was built.
template <typename Element>
struct List {
  char *begin, *end;

  Element& at(int index, int count) const {
    return *reinterpret_cast<Element*>(begin + (end - begin) / count * index);
  }
};

// A dnnl_memory_desc_t.
struct Description {
  static constexpr int kMost = 12, kBlocked = 2;

  int ndim;
  int64_t dims[kMost];
  int dtype;
  int64_t padded_dims[kMost], padded_offsets[kMost], offset;
  int kind;
  int64_t strides[kMost];
  int blocks;
  int64_t block_sizes[kMost], block_axes[kMost];
};

// Room for an NDArray that a function returns.
struct Returned {
  alignas(16) char bytes[1024];
};

// All are null in a build without oneDNN.
struct OneDnn {
  bool (*has_layout)(const Chunk*);
  void* (*take_layout)(Array*, const Description&);
  Returned (*plain_copy)(const Array*);
};

inline OneDnn onednn;

inline Layout plain_layout(const Shape& shape, int axis) {
  Layout layout{1, shape.dims()[axis], 1, 1};
  for (int other = 0; other < shape.ndim; ++other) {
    if (other != axis) (other < axis ? layout.outer : layout.inner) *= shape.dims()[other];
  }
  if (layout.inner == 1) return {1, layout.channels, layout.outer, layout.channels};
  return layout;
}

// MXNet's wrapper has it after a shared pointer.
inline const Description& description_of(const Array& array) {
  const char* wrapper = static_cast<char*>(layout_description(*array.chunk).get());
  return *reinterpret_cast<const Description*>(wrapper + sizeof(std::shared_ptr<void>));
}

// The layout of a whole array that oneDNN has left with its channels in blocks, or last.
inline std::optional<Layout> blocked_layout(const Array& array, int axis) {
  if (axis != 1 || array.dtype() != kFloat32 || array.byte_offset()) return {};
  if (!onednn.has_layout(array.chunk)) return {};
  const Description& found = description_of(array);
  const int64_t* dims = array.shape.dims();
  if (found.kind != Description::kBlocked || found.offset) return {};
  if (!std::equal(dims, dims + array.shape.ndim, found.dims, found.dims + found.ndim)) return {};
  if (found.blocks > 1 || (found.blocks == 1 && found.block_axes[0] != 1)) return {};
  Layout layout{dims[0], dims[1], 1, found.blocks ? found.block_sizes[0] : dims[1]};
  for (int inner = found.ndim - 1; inner > 1; --inner) {
    if (found.strides[inner] != layout.inner * layout.block) return {};
    layout.inner *= dims[inner];
  }
  const bool is_dense = found.strides[0] == layout.channels * layout.inner &&
                        found.strides[1] == (found.blocks ? layout.inner * layout.block : 1);
  if (!is_dense || !fits_strips(layout.block, layout.channels)) return {};
  return layout;
}

// Reaches arrays in MXNet's plain layout. It owns the copies that this takes.
class Plain {
 public:
  ~Plain() {
    for (Returned* copy : copies_) engine.release(copy);
  }

  // Other operators may be reading the array, so its own layout must stay.
  void* read(Array& array) {
    if (!onednn.has_layout(array.chunk)) return values_of(&array);
    return values_of(copies_.emplace_back(new Returned(onednn.plain_copy(&array))));
  }

  static void* write(Array& array) {
    engine.to_plain_layout(array.chunk);
    return values_of(&array);
  }

 private:
  static void* values_of(Handle array) {
    void* values = nullptr;
    if (engine.data(array, &values)) throw std::runtime_error("kvstore_hvd cannot reach an array.");
    return values;
  }

  std::vector<Returned*> copies_;
};

}  // namespace operands
