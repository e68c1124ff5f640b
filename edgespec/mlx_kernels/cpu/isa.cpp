#include "isa.h"

#include <sys/auxv.h>

#include <atomic>
#include <stdexcept>

namespace edgespec {
namespace {

constexpr const char* kNames[] = {"portable", "avx2", "avx512", "neon", "i8mm"};

std::vector<Isa> detect() {
  std::vector<Isa> found{Isa::portable};
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2")) {
    found.push_back(Isa::avx2);
    if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw")) found.push_back(Isa::avx512);
  }
#elif defined(__aarch64__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) {
    found.push_back(Isa::neon);
    if (getauxval(AT_HWCAP2) & HWCAP2_I8MM) found.push_back(Isa::i8mm);
  }
#endif
  return found;
}

std::atomic<Isa> current = detect().back();

}  // namespace

std::vector<std::string> supported_isas() {
  std::vector<std::string> names;
  for (Isa isa : detect()) names.push_back(kNames[int(isa)]);
  return names;
}

void use_isa(const std::string& name) {
  for (Isa isa : detect()) {
    if (name == kNames[int(isa)]) return current.store(isa);
  }
  throw std::invalid_argument("This machine does not run the instruction set " + name + ".");
}

Isa current_isa() { return current.load(std::memory_order_relaxed); }

}  // namespace edgespec
