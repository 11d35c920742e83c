// Whole weights and gradients that have memory only while they are needed.
//
// Each is an NDArray that keeps its identity, so that graphs and the tape may hold it. Tasks of
// MXNet's engine give it memory and take that away. They count as writes to it, so the engine's own
// dependencies put them before and after the operators that use it. On one host the same tasks
// also gather the weights and sum the gradients, through a board in the ranks' shared memory.

#include <cstring>
#include <memory>

#include "checksum.h"
#include "engine.h"
#include "loops.h"
#include "room.h"

namespace {

// Mirrored in paging.py. The tensor is `outer` runs of `length` slices, which the ranks divide.
struct Geometry {
  int64_t outer, length, slice_bytes, width;
};

struct Bytes {
  char* start;
  int64_t count;
};

class Tensor {
 public:
  // `array` has no memory yet, and gets none from MXNet. `spans` has a start and a stop for each rank.
  Tensor(std::shared_ptr<Room> room, Handle array, Handle changes, Geometry geometry,
         const int64_t* spans, int rank, int size)
      : geometry(geometry), bytes(geometry.outer * geometry.length * geometry.slice_bytes),
        room_(std::move(room)), spans_(spans, spans + 2 * size), rank_(rank) {
    engine.share(array, &this->array);
    engine.share(changes, &this->changes);
    delays_allocation(chunk()) = false;
  }

  ~Tensor() {
    drop_memory();
    engine.release(array), engine.release(changes);
  }

  Chunk& chunk() const { return *static_cast<Chunk*>(chunk_of(array)); }
  bool on_host() const { return chunk().device.type == 1; }

  void take_memory() {
    if (chunk().values) return;
    block_ = room_->take(bytes, on_host());
    void* values = block_.values;
    if (!on_host()) {  // MXNet keeps a pool for each GPU
      const uint32_t floats = bytes / 4 + 1;
      const Device device = chunk().device;
      if (engine.create(&floats, 1, device.type, device.id, 0, 0, &lender_) ||
          engine.data(lender_, &values)) {
        throw std::runtime_error("kvstore_hvd has no memory left for a sharded weight.");
      }
    }
    chunk().values = static_cast<char*>(values);
  }

  void drop_memory() {
    if (!chunk().values) return;
    if (engine.to_plain_layout) layout_description(chunk()).reset();
    chunk().values = nullptr, is_watched = false;
    if (lender_) engine.release(std::exchange(lender_, nullptr));
    if (std::exchange(is_travelling_, false)) room_->note_transfer(-1);
    room_->give_back(block_, bytes);
  }

  // Until it drops its memory, Horovod has it.
  void note_sending() {
    if (chunk().values && !std::exchange(is_travelling_, true)) room_->note_transfer(1);
  }

  char* plain_values() const {
    if (engine.to_plain_layout) engine.to_plain_layout(&chunk());
    return chunk().values;
  }

  // The parts of the whole tensor that, end to end, are a rank's shard.
  std::vector<Bytes> shard_of(int rank) const {
    std::vector<Bytes> parts;
    const int64_t start = spans_[2 * rank], stop = spans_[2 * rank + 1];
    for (int64_t run = 0; run < geometry.outer; ++run) {
      parts.push_back({plain_values() + (run * geometry.length + start) * geometry.slice_bytes,
                       (stop - start) * geometry.slice_bytes});
    }
    return parts;
  }

  int64_t shard_bytes() const {
    return geometry.outer * (spans_[2 * rank_ + 1] - spans_[2 * rank_]) * geometry.slice_bytes;
  }

  // A script can write to the array by any operator, which shows in its checksum.
  void note_values() {
    checksum_ = 0, is_watched = true;
    run_widest<AddChecksum>(static_cast<const char*>(plain_values()), bytes, &checksum_);
  }

  // `changes` adds up to the same on ranks that have written the same, however often they look.
  void write_back(char* shard, uint64_t* changes) {
    if (!is_watched) return;
    const uint64_t before = checksum_;
    note_values();
    if (checksum_ == before) return;
    *changes += checksum_ - before;
    for (const Bytes part : shard_of(rank_)) shard = std::copy_n(part.start, part.count, shard);
  }

  Handle array, changes;
  const Geometry geometry;
  const int64_t bytes;
  bool is_watched = false;

 private:
  const std::shared_ptr<Room> room_;
  const std::vector<int64_t> spans_;
  const int rank_;
  Pool::Block block_;
  Handle lender_ = nullptr;
  uint64_t checksum_ = 0;
  bool is_travelling_ = false;
};

// One rank's shards of several tensors, end to end. Each starts at a multiple of 8 bytes.
class Stream {
 public:
  void append(const std::vector<Bytes>& parts, int64_t tensor) {
    for (const Bytes part : parts) parts_.push_back({part, length, tensor}), length += part.count;
    length = (length + 7) / 8 * 8;
  }

  // Calls `visit(memory, its place in the window, its tensor)` for all that lies in a window.
  template <typename Visit>
  void each(int64_t window, int64_t size, Visit visit) const {
    for (const Part& part : parts_) {
      const int64_t start = std::max(part.place, window * size);
      const int64_t stop = std::min(part.place + part.bytes.count, (window + 1) * size);
      if (start >= stop) continue;
      const Bytes inside{part.bytes.start + start - part.place, stop - start};
      visit(inside, start - window * size, part.tensor);
    }
  }

  int64_t length = 0;

 private:
  struct Part {
    Bytes bytes;
    int64_t place, tensor;
  };

  std::vector<Part> parts_;
};

// As AddUp does, it adds in the order of the ranks.
template <typename Value>
struct SumInto {
  INLINE static void run(Bytes target, const char* const* terms, int count, double scale,
                         bool adds) {
    using Wide = decltype(widen(Value()));
    Value* const sum = reinterpret_cast<Value*>(target.start);
    const int64_t length = target.count / sizeof(Value);
    for (int64_t start = 0; start < length; start += kBlock) {
      const int64_t size = std::min(kBlock, length - start);
      const auto term = [&](int rank) { return reinterpret_cast<const Value*>(terms[rank]) + start; };
      Wide total[kBlock];
      const Value *const first = term(0), *const second = term(1);
      for (int64_t i = 0; i < size; ++i) total[i] = widen(first[i]) + widen(second[i]);
      for (int rank = 2; rank < count; ++rank) {
        const Value* const next = term(rank);
        for (int64_t i = 0; i < size; ++i) total[i] += widen(next[i]);
      }
      for (int64_t i = 0; i < size; ++i) total[i] *= Wide(scale);
      if (adds) {
        for (int64_t i = 0; i < size; ++i) total[i] += widen(sum[start + i]);
      }
      for (int64_t i = 0; i < size; ++i) {
        if constexpr (std::is_same_v<Value, Half>) sum[start + i] = to_half(total[i]);
        else sum[start + i] = total[i];
      }
    }
  }
};

// Mirrored in paging.py.
enum Action { kLoad, kNoteValues, kWatch, kWriteBack, kFree, kSum, kSend };

struct Entry {
  void* tensor;
  Handle shard;  // null for a gradient that is only to get memory, or to lose it
  int64_t adds;
};

// Without a board, `lane` only keeps the tasks in their order, and Horovod carries the values.
struct Lane {
  Handle lane;
  int64_t has_board, rank, size;
};

constexpr int64_t kMessageBytes = kPortion * sizeof(float);

class Paging : public Operands {
 public:
  Paging(std::shared_ptr<Room> room, Action action, const Entry* entries, int count,
         const Lane* lane, double scale)
      : room_(std::move(room)), action_(action), scale_(scale),
        team_(lane && lane->has_board ? values_of<BoardRow>(lane->lane) : nullptr,
              lane ? lane->rank : 0,
              lane && lane->has_board ? lane->size : 1, true),
        number_(team_.next_number()) {
    if (lane) use(lane->lane);
    for (const Entry* entry = entries; entry < entries + count; ++entry) {
      const auto& tensor = *static_cast<std::shared_ptr<Tensor>*>(entry->tensor);
      use(tensor->array);
      if (entry->shard && action != kSum) use(tensor->changes);
      items_.push_back({tensor, use(entry->shard), bool(entry->adds)});
    }
  }

  ~Paging() { team_.give_up_before(number_ + 1, false); }

  Device device() const { return items_[0].tensor->chunk().device; }

  void run() {
    if (action_ == kLoad) return load();
    if (action_ == kSum) return sum();
    for (const Item& item : items_) {
      Tensor& tensor = *item.tensor;
      const bool is_due = action_ == kWatch ? !tensor.is_watched : tensor.is_watched;
      if (action_ == kSend) {
        tensor.note_sending();
      } else if (action_ == kWriteBack || action_ == kFree) {
        write_back(item);
      } else if (is_due && tensor.on_host()) {
        tensor.note_values();
      }
      if (action_ == kFree) tensor.drop_memory();
    }
  }

 private:
  struct Item {
    std::shared_ptr<Tensor> tensor;
    Handle shard;
    bool adds;
  };

  void write_back(const Item& item) {
    if (!item.shard || !item.tensor->is_watched) return;
    item.tensor->write_back(values_of<char>(item.shard), values_of<uint64_t>(item.tensor->changes));
  }

  void load() {
    int64_t bytes = 0;
    for (const Item& item : items_) bytes += item.tensor->chunk().values ? 0 : item.tensor->bytes;
    if (bytes) room_->await(bytes, device());
    for (const Item& item : items_) {
      write_back(item);
      item.tensor->take_memory();
      item.tensor->plain_values();
    }
    if (team_.size == 1) return;
    gather();
    for (const Item& item : items_) {
      if (item.tensor->is_watched) item.tensor->note_values();
    }
  }

  void gather() {
    const std::vector<Stream> wholes = whole_streams();
    const Stream own = shard_stream();
    const auto fill = [&](int64_t portion, const float* message) {
      const auto copy = [&](Bytes part, int64_t place, int64_t) {
        std::memcpy(part.start, reinterpret_cast<const char*>(message) + place, part.count);
      };
      wholes[portion % team_.size].each(portion / team_.size, kMessageBytes, copy);
    };
    const auto offer = [&](int64_t portion, float* message) {
      own.each(portion / team_.size, kMessageBytes, [&](Bytes part, int64_t place, int64_t) {
        std::memcpy(reinterpret_cast<char*>(message) + place, part.start, part.count);
      });
      fill(portion, message);
    };
    uint64_t changes = 0;
    for (const Item& item : items_) changes += *values_of<uint64_t>(item.tensor->changes);
    try {
      exchange(wholes, kMessageBytes, changes, offer, fill);
    } catch (const std::runtime_error& error) {
      throw std::runtime_error(
          std::string(error.what()) +
          " Or the ranks have written different values to a sharded weight: all must make the "
          "same writes to it, once all have finished using it, as after kv.barrier().");
    }
  }

  // A message has a window for each other rank, with this rank's term of that one's shard.
  void sum() {
    const std::vector<Stream> wholes = whole_streams();
    const Stream own = shard_stream();
    const int rank = team_.rank, size = team_.size;
    const int64_t window = kMessageBytes / (size - 1) / 64 * 64;
    const auto place_of = [&](int owner, int sender) {
      return (owner - sender - 1 + size) % size * window;
    };
    const auto offer = [&](int64_t portion, float* message) {
      room_->note_sum(0);
      for (int step = 1; step < size; ++step) {
        const int owner = (rank + step) % size;
        char* const start = reinterpret_cast<char*>(message) + place_of(owner, rank);
        wholes[owner].each(portion / size, window, [&](Bytes part, int64_t place, int64_t) {
          std::memcpy(start + place, part.start, part.count);
        });
      }
    };
    std::vector<const char*> messages(size), terms(size);
    const auto add = [&](int64_t portion, const float* message) {
      const int sender = portion % size;
      messages[sender] = reinterpret_cast<const char*>(message) + place_of(rank, sender);
      if ((sender + 1) % size != rank) return;  // more are to come
      own.each(portion / size, window, [&](Bytes target, int64_t place, int64_t) {
        // The shard is one run where the whole gradient may have several.
        wholes[rank].each(portion / size, window, [&](Bytes part, int64_t at, int64_t index) {
          if (at < place || at >= place + target.count) return;
          for (int other = 0; other < size; ++other) {
            terms[other] = other == rank ? part.start : messages[other] + at;
          }
          add_terms({target.start + at - place, part.count}, terms, items_[index]);
        });
      });
    };
    room_->note_sum(1);
    const std::shared_ptr<void> ends(nullptr, [&](void*) {
      room_->note_sum(-1);
      for (const Item& item : items_) item.tensor->drop_memory();
    });
    exchange(wholes, window, 0, offer, add);
  }

  void add_terms(Bytes target, const std::vector<const char*>& terms, const Item& item) const {
    const auto by = [&](auto loop) {
      run_widest<decltype(loop)>(target, terms.data(), team_.size, scale_, item.adds);
    };
    switch (item.tensor->geometry.width) {
      case 2: return by(SumInto<Half>());
      case 4: return by(SumInto<float>());
      default: return by(SumInto<double>());
    }
  }

  template <typename Make, typename Take>
  void exchange(const std::vector<Stream>& wholes, int64_t window, uint64_t check, Make make,
                Take take) {
    int64_t longest = 0;
    for (const Stream& stream : wholes) longest = std::max(longest, stream.length);
    const double start = now();
    team_.give_up_before(number_, true);
    const uint64_t signature = 1 + longest + check + (number_ << 48);
    const double waited = team_.share_out(longest / window + 1, signature, make, take);
    charge(kWaiting, waited), charge(kSums, now() - start - waited);
    trace(kSums, start + waited, now());
  }

  std::vector<Stream> whole_streams() const {
    std::vector<Stream> streams(team_.size);
    for (int rank = 0; rank < team_.size; ++rank) {
      for (size_t index = 0; index < items_.size(); ++index) {
        if (items_[index].shard) streams[rank].append(items_[index].tensor->shard_of(rank), index);
      }
    }
    return streams;
  }

  Stream shard_stream() const {
    Stream stream;
    for (const Item& item : items_) {
      if (item.shard) stream.append({{values_of<char>(item.shard), item.tensor->shard_bytes()}}, 0);
    }
    return stream;
  }

  const std::shared_ptr<Room> room_;
  const Action action_;
  const double scale_;
  const Team team_;
  const uint64_t number_;
  std::vector<Item> items_;
};

std::shared_ptr<Room>& room_at(void* handle) { return *static_cast<std::shared_ptr<Room>*>(handle); }

}  // namespace

extern "C" void kvstore_hvd_make_room(void** room) { *room = new auto(std::make_shared<Room>()); }

extern "C" void kvstore_hvd_drop_room(void* room) { delete &room_at(room); }

extern "C" void kvstore_hvd_queuing(void* room, int thread) {
  room_at(room)->set_queuing_thread(thread);
}

extern "C" void kvstore_hvd_take_peak(void* room, int64_t* peak) {
  *peak = room_at(room)->take_peak();
}

extern "C" void kvstore_hvd_make_tensor(void* room, Handle array, Handle changes,
                                        const void* geometry, const int64_t* spans, int rank,
                                        int size, void** tensor) {
  *tensor = new auto(std::make_shared<Tensor>(room_at(room), array, changes,
                                              *static_cast<const Geometry*>(geometry), spans, rank,
                                              size));
}

extern "C" void kvstore_hvd_drop_tensor(void* tensor) {
  delete static_cast<std::shared_ptr<Tensor>*>(tensor);
}

extern "C" int kvstore_hvd_page(void* room, int action, const void* entries, int count,
                                const void* lane, double scale) {
  auto* task = new Paging(room_at(room), Action(action), static_cast<const Entry*>(entries), count,
                          static_cast<const Lane*>(lane), scale);
  return task->queue(task, 0, "kvstore_hvd_page", true);
}
