// What our tasks need of MXNet's engine. This includes no MXNet header and links to no MXNet
// library, so one build serves any MXNet: library.py hands over the functions.

#pragma once

#include <cstdint>
#include <stdexcept>
#include <unordered_set>
#include <vector>

using Handle = void*;  // of an NDArray

// Mirrored by a table in library.py.
struct Mxnet {
  int (*push)(void (*run)(void*, void*), void* task, void (*release)(void*), const int* context,
              Handle* reads, int read_count, Handle* writes, int write_count, const int* property,
              int priority, const char* name);
  int (*share)(Handle, Handle*);
  int (*release)(Handle);
  int (*data)(Handle, void**);
  int (*is_fresh)(Handle, int*);
  int (*set_fresh)(Handle, int);
  int (*from_dlpack)(void* tensor, bool transient, Handle*);
  void (*to_plain_layout)(void* chunk);  // null in a build without MKLDNN
  int (*create)(const uint32_t* shape, int ndim, int device_type, int device, int delays, int dtype,
                Handle*);
  int (*push_async)(void* run, void* task, void (*release)(void*), const int* context, Handle* reads,
                    int read_count, Handle* writes, int write_count, const int* property,
                    int priority, const char* name, bool waits);
};

extern Mxnet engine;

// An NDArray's first member points to the chunk that holds its memory. Views share it.
inline void* chunk_of(Handle array) { return *static_cast<void**>(array); }

// The arrays of some work, by handles of its own: Python may free its ones before the work runs.
class Operands {
 public:
  ~Operands() {
    for (Handle array : arrays_) engine.release(array);
  }

  // Queues `work->run()` for when the arrays are ready, takes `work` over, and returns MXNet's
  // status. Work that `blocks` gets one of MXNet's spare threads, so operators go on beside it.
  template <typename Work>
  int queue(Work* work, int device, const char* name, bool blocks = false) {
    const int cpu[] = {1, device}, prioritized = 3;
    return engine.push([](void*, void* own) { static_cast<Work*>(own)->run(); }, work,
                       [](void* own) { delete static_cast<Work*>(own); }, cpu, nullptr, 0,
                       arrays_.data(), variables_, blocks ? &prioritized : nullptr, 0, name);
  }

 protected:
  // Every array counts as written, since its layout may change.
  Handle use(Handle array) {
    if (!array) return nullptr;
    const Handle own = hold(array);
    // The engine hangs on a variable that comes twice, so repeated ones are kept at the end.
    if (chunks_.insert(chunk_of(own)).second) std::swap(arrays_[variables_++], arrays_.back());
    return own;
  }

  // Keeps an array alive without waiting for it.
  Handle hold(Handle array) {
    engine.share(array, &arrays_.emplace_back());
    return arrays_.back();
  }

  template <typename Value>
  static Value* values_of(Handle array) {
    if (!array) return nullptr;
    // An inference pass leaves weights in a layout of MKLDNN's, and may move them.
    if (engine.to_plain_layout) engine.to_plain_layout(chunk_of(array));
    void* values = nullptr;
    if (engine.data(array, &values)) throw std::runtime_error("kvstore_hvd cannot reach an array.");
    return static_cast<Value*>(values);
  }

 private:
  std::vector<Handle> arrays_;
  std::unordered_set<void*> chunks_;
  int variables_ = 0;
};

// Work that MXNet's engine runs once, like an operator.
class Task : public Operands {
 public:
  virtual ~Task() = default;
  virtual void run() = 0;
  int push(int device, const char* name) { return queue(this, device, name); }
};
