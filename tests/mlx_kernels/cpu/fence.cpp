// Preloaded, this ends each of the kernels' working buffers at a page that cannot be touched. Unlike AddressSanitizer
// it needs no other build, so it also catches what the optimizer gets wrong.
#include <sys/mman.h>
#include <unistd.h>

#include <new>

struct Mapping {
  char* start;
  size_t size;
};

void* operator new(size_t count, std::align_val_t alignment) {
  const size_t page = getpagesize(), used = (count + size_t(alignment) - 1) & -size_t(alignment);
  const size_t size = (used + sizeof(Mapping) + page - 1) / page * page + page;
  char* start = static_cast<char*>(mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  char* fence = start + size - page;
  mprotect(fence, page, PROT_NONE);
  reinterpret_cast<Mapping*>(fence - used)[-1] = {start, size};
  return fence - used;
}

void operator delete(void* data, std::align_val_t) noexcept {
  if (data) munmap(static_cast<Mapping*>(data)[-1].start, static_cast<Mapping*>(data)[-1].size);
}

void operator delete(void* data, size_t, std::align_val_t alignment) noexcept { operator delete(data, alignment); }
