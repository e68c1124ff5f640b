// A file of packed weights as one array, which is mapped at once and ends up in huge pages.
#include <fcntl.h>
#include <malloc.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <fstream>
#include <mutex>
#include <sstream>
#include <system_error>
#include <thread>

#include "extension.h"
#include "threads.h"

namespace edgespec {
namespace {

constexpr size_t kHuge = 2 << 20;
constexpr int kLine = 64;  // bytes. A file is an array of cache lines, since one axis counts only to 2^31.
constexpr int kAnonymous = MAP_PRIVATE | MAP_ANONYMOUS, kWritable = PROT_READ | PROT_WRITE;

bool read_fully(int file, char* data, size_t begin, size_t end) {
  while (begin < end) {
    const ssize_t count = pread(file, data + begin, end - begin, begin);
    if (count <= 0) return false;
    begin += count;
  }
  return true;
}

bool has_huge_pages() {
  std::string modes;
  std::getline(std::ifstream("/sys/kernel/mm/transparent_hugepage/enabled"), modes);
  return !modes.empty() && modes.find("[never]") == modes.npos;
}

// The part of an array that lies in whole huge pages, and the file that it shows.
class Mapping {
 public:
  Mapping(int file, char* data, size_t size) : file_(fcntl(file, F_DUPFD_CLOEXEC, 0)), data_(data), size_(size) {
    if (!size) return;
    if (mmap(data, size, PROT_READ, MAP_PRIVATE | MAP_FIXED, file, 0) == MAP_FAILED) {
      mmap(data, size, kWritable, kAnonymous | MAP_FIXED, -1, 0);
      whole = read_fully(file, data, 0, size);
    }
    madvise(data, size, MADV_HUGEPAGE);
  }
  ~Mapping() { close(file_); }

  // Makes the memory ordinary again, before it goes back to its allocator.
  void release() {
    std::lock_guard lock(mutex_);
    released_ = true;
    if (size_) mmap(data_, size_, kWritable, kAnonymous | MAP_FIXED, -1, 0);
  }

  // Each piece is replaced by an equal one in a single step, so the kernels may read meanwhile.
  void move_to_huge_pages() {
    if (!has_huge_pages() || file_bytes_in_huge_pages() >= size_ / 2) return;
    void* const spare = mmap(nullptr, size_ + kHuge, kWritable, kAnonymous, -1, 0);
    if (spare == MAP_FAILED) return;
    char* const start = static_cast<char*>(spare);
    char* const copy = start + -uintptr_t(start) % kHuge;
    madvise(spare, size_ + kHuge, MADV_HUGEPAGE);
    size_t moved = 0;
    while (moved < size_ && read_fully(file_, copy, moved, moved + kHuge) && replace(moved, copy + moved)) {
      moved += kHuge;
    }
    // What has moved has left a gap, which may be someone else's by now.
    munmap(start, copy - start);
    munmap(copy + moved, start + size_ + kHuge - (copy + moved));
  }

  bool whole = true;

 private:
  bool replace(size_t offset, char* page) {
    std::lock_guard lock(mutex_);
    return !released_ && mremap(page, kHuge, kHuge, MREMAP_MAYMOVE | MREMAP_FIXED, data_ + offset) != MAP_FAILED;
  }

  // Of those that have been read. Few file systems cache in huge pages, and only what was first read through a mapping.
  size_t file_bytes_in_huge_pages() const {
    const std::string heading = (std::ostringstream() << std::hex << uintptr_t(data_) << '-').str();
    std::ifstream mappings("/proc/self/smaps");
    std::string word;
    while (mappings >> word && !word.starts_with(heading)) continue;
    while (mappings >> word && word != "FilePmdMapped:") continue;
    size_t kibibytes = 0;
    mappings >> kibibytes;
    return kibibytes << 10;
  }

  const int file_;
  char* const data_;
  const size_t size_;
  std::mutex mutex_;
  bool released_ = false;
};

struct MappedFile {
  mx::array lines;
  std::shared_ptr<Mapping> mapping;
};

// The addresses come from MLX, so that MLX counts the memory.
MappedFile map_file(int file) {
  struct stat status;
  require(fstat(file, &status) == 0 && status.st_size >= kLine, "The file is empty.");
  const size_t size = status.st_size / kLine * kLine, span = size / kHuge * kHuge, alignment = span ? kHuge : kLine;
  auto buffer = mx::allocator::allocator().malloc(size + alignment);
  const size_t skipped = -uintptr_t(buffer.raw_ptr()) % alignment;
  char* const data = static_cast<char*>(buffer.raw_ptr()) + skipped;
  const auto mapping = std::make_shared<Mapping>(file, data, span);
  mx::allocator::Data memory(buffer, [mapping](mx::allocator::Buffer buffer) {
    mapping->release();
    mx::allocator::allocator().free(buffer);
  });
  mx::array lines(mx::Shape{int(size / kLine), kLine}, mx::uint8, nullptr, {});
  lines.set_data(std::move(memory), size, lines.strides(), {true, true, false}, skipped);
  lines.set_status(mx::array::Status::available);
  require(mapping->whole && read_fully(file, data, span, size), "The file cannot be read.");
  return {lines, mapping};
}

void move_in_background(const MappedFile& file) {
  constexpr int kNice = 10;  // a tenth of a core, while a reply needs them all
  if (file.lines.nbytes() < kHuge) return;
  try {
    std::thread([mapping = file.mapping] {
      setpriority(PRIO_PROCESS, gettid(), kNice);
      mapping->move_to_huge_pages();
    }).detach();
  } catch (const std::system_error&) {
    // The weights stay where they are.
  }
}

// The bytes from a line on, with the shape and type of another array. Nothing is copied.
mx::array array_at(const MappedFile& file, size_t line, const mx::array& like) {
  require(line * kLine + like.nbytes() <= file.lines.nbytes(), "The file is too short.");
  mx::array array(like.shape(), like.dtype(), nullptr, {});
  const size_t offset = line * kLine / like.itemsize();
  array.copy_shared_buffer(file.lines, array.strides(), {true, true, like.ndim() <= 1}, array.size(), offset);
  array.set_status(mx::array::Status::available);
  return array;
}

uint64_t sum_words(const char* data, size_t size) {
  uint64_t total = 0;
  std::memcpy(&total, data + size / 8 * 8, size % 8);
  for (size_t at = 0; at + 8 <= size; at += 8) {
    uint64_t word;
    std::memcpy(&word, data + at, 8);
    total += word;
  }
  return total;
}

// Catches flipped bits, and stretches that are lost or misplaced, as fast as memory is read. Each page's words are
// summed, and the sum is weighted by an odd number that says where the page is. So a file's checksum is the sum of
// those of its arrays, each given the line at which it starts.
mx::array checksum(const mx::array& array, size_t line) {
  constexpr size_t kPage = 4096, kShare = 1 << 16;  // bytes; a share is a task's
  const size_t begin = line * kLine, end = begin + array.nbytes();
  return lazy("Checksum", {array}, {{{}, mx::uint64}}, [=](const Buffers& in, const Buffers& out) {
    std::atomic<uint64_t> total = 0;
    parallel_for((end - begin + kShare - 1) / kShare, [&](size_t task) {
      const size_t last = std::min(end, begin + (task + 1) * kShare);
      uint64_t sum = 0;
      for (size_t at = begin + task * kShare, next; at < last; at = next) {
        next = std::min(last, (at / kPage + 1) * kPage);
        sum += sum_words(in[0].as<char>() + (at - begin), next - at) * (2 * (at / kPage) + 1);
      }
      total += sum;
    });
    *out[0].as<uint64_t>() = total;
  })[0];
}

const Bindings bindings([](nb::module_& m) {
  using namespace nb::literals;
  m.attr("LINE") = kLine;
  nb::class_<MappedFile>(m, "MappedFile")
      .def_prop_ro("lines", [](const MappedFile& file) { return file.lines; })
      .def("array_at", &array_at, "line"_a, "like"_a)
      .def("move_to_huge_pages", &move_in_background);
  m.def("map_file", &map_file, "descriptor"_a, nb::call_guard<nb::gil_scoped_release>());
  m.def("trim_heap", [] { malloc_trim(0); });
  m.def("checksum", &checksum, "array"_a, "line"_a);
});

}  // namespace
}  // namespace edgespec
