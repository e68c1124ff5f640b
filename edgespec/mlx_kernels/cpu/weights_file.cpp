// A file of packed weights as one array in huge pages, from which the kernels read up to a third faster.
#include <malloc.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <fstream>
#include <numeric>

#include "extension.h"
#include "threads.h"

namespace edgespec {
namespace {

constexpr size_t kHuge = 2 << 20;
constexpr int kLine = 64;      // bytes. A file is an array of cache lines, since one axis counts only to 2^31.
constexpr size_t kProbes = 8;  // huge pages that show how the system maps a file

size_t whole_lines(int file) {
  struct stat status;
  require(fstat(file, &status) == 0 && status.st_size >= kLine, "The file is empty.");
  return status.st_size / kLine * kLine;
}

// The memory comes from MLX, so that MLX counts it. `release` runs before it goes back.
mx::array aligned_lines(size_t size, size_t alignment, std::function<void(char*)> release = [](char*) {}) {
  auto buffer = mx::allocator::allocator().malloc(size + alignment);
  char* start = static_cast<char*>(buffer.raw_ptr());
  const size_t skipped = -uintptr_t(start) % alignment;
  mx::allocator::Data memory(buffer, [=](mx::allocator::Buffer buffer) {
    release(start + skipped);
    mx::allocator::allocator().free(buffer);
  });
  mx::array lines(mx::Shape{int(size / kLine), kLine}, mx::uint8, nullptr, {});
  lines.set_data(std::move(memory), size, lines.strides(), {true, true, false}, skipped);
  lines.set_status(mx::array::Status::available);
  return lines;
}

size_t file_bytes_in_huge_pages() {
  std::ifstream totals("/proc/self/smaps_rollup");
  size_t kibibytes = 0;
  for (std::string word; totals >> word;) {
    if (word == "FilePmdMapped:") totals >> kibibytes;
  }
  return kibibytes << 10;
}

// Nothing, unless the file system keeps the file in huge pages.
std::optional<mx::array> map_file(int file) {
  const size_t size = whole_lines(file), span = size / kHuge * kHuge, rest = size - span;
  if (span < kProbes * kHuge) return {};
  mx::array lines = aligned_lines(size, kHuge, [=](char* data) {
    mmap(data, span, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
  });
  char* data = lines.data<char>();
  const size_t before = file_bytes_in_huge_pages();
  if (mmap(data, span, PROT_READ, MAP_PRIVATE | MAP_FIXED, file, 0) == MAP_FAILED) return {};
  if (madvise(data, span, MADV_HUGEPAGE) != 0 || pread(file, data + span, rest, span) != ssize_t(rest)) return {};
  for (size_t probe = 0; probe < kProbes; ++probe) static_cast<volatile char*>(data)[span / kProbes * probe];
  if (file_bytes_in_huge_pages() < before + kProbes / 2 * kHuge) return {};
  return lines;
}

mx::array read_file(int file) {
  const size_t size = whole_lines(file);
  mx::array lines = aligned_lines(size, size < kHuge ? kLine : kHuge);
  char* data = lines.data<char>();
  if (size >= kHuge) madvise(data, size / kHuge * kHuge, MADV_HUGEPAGE);
  std::atomic<bool> whole = true;
  parallel_for((size + kHuge - 1) / kHuge, [&](size_t page) {
    const size_t start = page * kHuge, count = std::min(kHuge, size - start);
    if (pread(file, data + start, count, start) != ssize_t(count)) whole = false;
  });
  require(whole, "The file cannot be read.");
  return lines;
}

// Catches flipped bits, and stretches that are lost or misplaced, as fast as memory is read. Each page's words are
// summed, and the sum is weighted by an odd number that says where the page is.
uint64_t sum_pages(const char* data, size_t begin, size_t end) {
  constexpr size_t kPage = 4096;
  uint64_t total = 0;
  for (size_t at = begin; at < end; at += kPage) {
    uint64_t words[kPage / 8];
    if (end - at < kPage) std::memset(words, 0, kPage);
    std::memcpy(words, data + at, std::min(kPage, end - at));
    total += std::reduce(words, words + kPage / 8) * (2 * (at / kPage) + 1);
  }
  return total;
}

mx::array checksum(const mx::array& array) {
  constexpr size_t kShare = 1 << 16;  // bytes in a task
  return lazy("Checksum", {array}, {{{}, mx::uint64}}, [size = array.nbytes()](auto& in, auto& out) {
    std::atomic<uint64_t> total = 0;
    parallel_for((size + kShare - 1) / kShare, [&](size_t task) {
      total += sum_pages(static_cast<char*>(in[0].data), task * kShare, std::min(size, (task + 1) * kShare));
    });
    *static_cast<uint64_t*>(out[0].data) = total;
  })[0];
}

const Bindings bindings([](nb::module_& m) {
  using namespace nb::literals;
  m.attr("LINE") = kLine;
  m.def("map_file", &map_file, "descriptor"_a, nb::call_guard<nb::gil_scoped_release>());
  m.def("read_file", &read_file, "descriptor"_a, nb::call_guard<nb::gil_scoped_release>());
  m.def("trim_heap", [] { malloc_trim(0); });
  m.def("checksum", &checksum, "array"_a);
});

}  // namespace
}  // namespace edgespec
