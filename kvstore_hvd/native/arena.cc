// NDArrays in memory that the other ranks of a host can map.
//
// The memory is a few anonymous files (memfd), the segments. They have no name in any folder, so
// the size of /dev/shm does not limit them, only processes of the same user can open them, and they
// are gone with their last process. Addresses are never used twice, so a new array holds zeros.
//
// An array's pages are given back when the process that placed it frees it. A joint block is
// different: it holds arrays of which every process has its own view, for as long as it likes. So
// the block begins with a count of those views, and whoever frees the last gives the pages back.

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "chunk.h"
#include "engine.h"

namespace {

constexpr int64_t kAlignment = 256, kLeastSegment = 64 << 20;

// Mirrored in arena.py. Says where another process finds an array.
struct Address {
  int64_t process, file, inode, offset;
  int64_t joint;  // the offset of the joint block that it lies in, or -1
};

// Mirrored in arena.py.
struct Form {
  int64_t bytes, device, type_code, bits, ndim;
  const int64_t* shape;
};

// The start of a joint block, which has whole pages to itself.
struct Joint {
  std::atomic<int64_t> views;
  int64_t bytes;
};

struct Segment {
  int file = -1;
  char* base = nullptr;
  int64_t inode = 0, size = 0, used = 0;
  std::map<int64_t, int64_t> arrays;  // the starts and ends of those that this process placed

  ~Segment() {
    const int cause = errno;
    if (base) munmap(base, size);
    if (file >= 0) close(file);
    errno = cause;
  }
};

// Never destroyed: MXNet frees arrays until the process ends.
struct Arena {
  std::mutex lock;
  std::map<int64_t, std::weak_ptr<Segment>> segments;  // by inode
  std::weak_ptr<Segment> newest;
  int64_t placed_bytes = 0;
  bool forked = false;
}& arena = *new Arena;

int64_t round_up(int64_t count, int64_t unit) { return (count + unit - 1) / unit * unit; }

// A child, such as a DataLoader's worker, must not be able to change its parent's arrays. It keeps
// no descriptor, and its mappings hold no page that the ranks have given back.
const int fork_handler = pthread_atfork(nullptr, nullptr, [] {
  new (&arena.lock) std::mutex;
  arena.forked = true;
  for (const auto& entry : arena.segments) {
    if (const auto segment = entry.second.lock()) {
      mmap(segment->base, segment->size, PROT_READ | PROT_WRITE,
           MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, segment->file, 0);
      close(segment->file);
      segment->file = -1;
    }
  }
});

// Takes the file over. These functions return null with the cause in errno.
std::shared_ptr<Segment> map_file(int file) {
  auto segment = std::make_shared<Segment>();
  segment->file = file;
  struct stat facts;
  if (file < 0 || fstat(file, &facts)) return nullptr;
  void* base = mmap(nullptr, facts.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (base == MAP_FAILED) return nullptr;
  segment->base = static_cast<char*>(base);
  segment->inode = facts.st_ino, segment->size = facts.st_size;
  for (auto entry = arena.segments.begin(); entry != arena.segments.end();) {
    entry = entry->second.expired() ? arena.segments.erase(entry) : std::next(entry);
  }
  return segment;
}

std::shared_ptr<Segment> new_segment(int64_t size) {
  const int close_on_exec = 1, file = syscall(SYS_memfd_create, "kvstore_hvd", close_on_exec);
  if (file < 0) return nullptr;
  if (fchmod(file, 0600) || ftruncate(file, size)) {
    Segment closes;
    closes.file = file;
    return nullptr;
  }
  const auto segment = map_file(file);
  if (segment) arena.segments[segment->inode] = segment;
  return segment;
}

// Gives back the pages of a freed array that no other array is on.
void free_pages(Segment& segment, int64_t start) {
  const std::lock_guard<std::mutex> guard(arena.lock);
  const int64_t page = getpagesize(), stop = segment.arrays[start];
  const auto next = segment.arrays.erase(segment.arrays.find(start));
  const int64_t after = next == segment.arrays.begin() ? 0 : std::prev(next)->second;
  const int64_t before = next == segment.arrays.end() ? segment.size : next->first;
  const int64_t first = std::max(start / page * page, round_up(after, page));
  const int64_t last = std::min(round_up(stop, page), before / page * page);
  arena.placed_bytes -= stop - start;
  if (first < last && !arena.forked) {
    fallocate(segment.file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, first, last - first);
  }
}

void leave_joint(Segment& segment, Joint& joint, int64_t offset, int64_t bytes) {
  const std::lock_guard<std::mutex> guard(arena.lock);
  segment.arrays.erase(offset);
  arena.placed_bytes -= bytes;
  if (!arena.forked && --joint.views == 0) {
    const int64_t start = reinterpret_cast<char*>(&joint) - segment.base;
    fallocate(segment.file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, start, joint.bytes);
  }
}

// A DLManagedTensor, followed by what keeps its memory.
struct Tensor {
  void* values;
  int device_type, device, ndim;
  uint8_t type_code, bits;
  uint16_t lanes;
  const int64_t *shape, *strides;
  uint64_t offset;
  void* manager;
  void (*release)(Tensor*);
  std::shared_ptr<Segment> segment;
  bool placed;
  Joint* joint;
  int64_t bytes;
};

int wrap(std::shared_ptr<Segment> segment, int64_t offset, bool placed, Joint* joint,
         const Form& form, Handle* array) {
  const auto release = [](Tensor* tensor) {
    Segment& segment = *tensor->segment;
    const int64_t offset = static_cast<char*>(tensor->values) - segment.base;
    if (tensor->placed) free_pages(segment, offset);
    if (tensor->joint) leave_joint(segment, *tensor->joint, offset, tensor->bytes);
    delete tensor;
  };
  if (joint) ++joint->views;
  char* values = segment->base + offset;
  auto* tensor = new Tensor{values, 1, 0, int(form.ndim), uint8_t(form.type_code),
                            uint8_t(form.bits), 1, form.shape, nullptr, 0, nullptr, release,
                            std::move(segment), placed, joint, form.bytes};
  if (engine.from_dlpack(tensor, false, array)) return EINVAL;
  // MXNet puts every array from DLPack on cpu(0), and scripts often give each rank another cpu(i).
  Chunk& chunk = *static_cast<Chunk*>(chunk_of(*array));
  if (chunk.values != values || chunk.bytes != form.bytes) return ENOTSUP;
  chunk.device.id = form.device;
  return 0;
}

}  // namespace

// Makes an array of zeros, or a `joint` block. Returns 0 or an errno.
extern "C" int kvstore_hvd_allocate(const void* description, int joint, Handle* array) {
  const Form& form = *static_cast<const Form*>(description);
  std::unique_lock<std::mutex> guard(arena.lock);
  if (arena.forked) return ECHILD;
  const int64_t page = getpagesize(), unit = joint ? page : kAlignment;
  const int64_t bytes = round_up(form.bytes, unit);
  auto segment = arena.newest.lock();
  if (!segment || round_up(segment->used, unit) + bytes > segment->size) {
    // Each is as large as all that came before, so that there are few.
    segment = new_segment(round_up(std::max({bytes, kLeastSegment, arena.placed_bytes}), page));
    if (!segment) return errno;
    arena.newest = segment;
  }
  // Claims the pages now. A write to one that cannot be had would be a SIGBUS.
  const int64_t offset = round_up(segment->used, unit);
  while (fallocate(segment->file, 0, offset, form.bytes)) {
    if (errno != EINTR) return errno;
  }
  segment->used = offset + bytes;
  segment->arrays[offset] = offset + form.bytes;
  arena.placed_bytes += form.bytes;
  guard.unlock();
  Joint* block = joint ? new (segment->base + offset) Joint{{0}, bytes} : nullptr;
  return wrap(segment, offset, !joint, block, form, array);
}

// Whether this process has allocated the array.
extern "C" int kvstore_hvd_locate(Handle array, int64_t bytes, void* found) {
  const Chunk& chunk = *static_cast<Chunk*>(chunk_of(array));
  const std::lock_guard<std::mutex> guard(arena.lock);
  for (const auto& entry : arena.segments) {
    const auto segment = entry.second.lock();
    if (segment && chunk.bytes == bytes && segment->arrays.count(chunk.values - segment->base)) {
      const int64_t offset = chunk.values - segment->base;
      *static_cast<Address*>(found) = {getpid(), segment->file, segment->inode, offset, -1};
      return 1;
    }
  }
  return 0;
}

// Makes an array on the memory at an address. Returns 0 or an errno.
extern "C" int kvstore_hvd_attach(const void* description, const void* where, Handle* array) {
  const Form& form = *static_cast<const Form*>(description);
  const Address& address = *static_cast<const Address*>(where);
  std::unique_lock<std::mutex> guard(arena.lock);
  auto segment = arena.segments[address.inode].lock();
  if (!segment) {
    const auto path =
        "/proc/" + std::to_string(address.process) + "/fd/" + std::to_string(address.file);
    // In another container the same number is another process, whose files must not be opened.
    char link[32] = {};
    struct stat facts;
    if (readlink(path.c_str(), link, sizeof link - 1) < 0 || stat(path.c_str(), &facts)) return errno;
    if (std::string(link).rfind("/memfd:kvstore_hvd", 0) || int64_t(facts.st_ino) != address.inode) {
      return ESRCH;
    }
    segment = map_file(open(path.c_str(), O_RDWR | O_CLOEXEC));
    if (!segment) return errno;
    arena.segments[address.inode] = segment;
  }
  if (address.offset + form.bytes > segment->size) return ESRCH;
  Joint* joint = nullptr;
  if (address.joint >= 0) {
    joint = reinterpret_cast<Joint*>(segment->base + address.joint);
    arena.placed_bytes += form.bytes;
  }
  guard.unlock();
  return wrap(segment, address.offset, false, joint, form, array);
}
