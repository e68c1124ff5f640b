// Prints the best rate, in bytes per second, at which the given number of threads can read memory.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

constexpr size_t kSize = size_t(1) << 30, kLine = 64;

// Touches each cache line once. Memory serves several streams faster than one.
void touch(const volatile char* data, size_t size, size_t streams) {
  const size_t length = size / streams - 5 * kLine;  // so that the streams fall in different sets of the cache
  for (size_t at = 0; at < length; at += kLine) {
    for (size_t stream = 0; stream < streams; ++stream) (void)data[stream * length + at];
  }
}

int main(int, char** arguments) {
  const size_t threads = std::atoi(arguments[1]), share = kSize / threads;
  char* data = static_cast<char*>(mmap(nullptr, kSize, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  madvise(data, kSize, MADV_HUGEPAGE);
  std::memset(data, 1, kSize);
  double best = 0;
  for (size_t streams : {1, 4, 8, 12, 1, 4, 8, 12}) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> readers;
    for (size_t i = 0; i < threads; ++i) readers.emplace_back(touch, data + i * share, share, streams);
    for (auto& reader : readers) reader.join();
    best = std::max(best, kSize / std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  std::printf("%.0f\n", best);
}
