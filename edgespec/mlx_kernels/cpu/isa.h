// Choosing an instruction set at run time.
//
// A header declares `template <Isa> void kernel(...)`. A file named *.simd.cpp, which is compiled once for each set,
// defines `kernel<kIsa>`. Such a file keeps its helpers in an unnamed namespace and has no run-time initializers.
#pragma once

#include <string>
#include <vector>

namespace edgespec {

enum class Isa { portable, avx2, avx512, neon, i8mm };

#ifdef EDGESPEC_ISA
constexpr Isa kIsa = Isa::EDGESPEC_ISA;
#endif

#ifdef EDGESPEC_ISA_i8mm  // NEON with one more instruction
#define EDGESPEC_ISA_neon
#endif

// The names of the sets that this machine runs, slowest first. The last is in use until `use_isa` names another.
std::vector<std::string> supported_isas();
void use_isa(const std::string& name);
Isa current_isa();

// with_isa([&]<Isa I> { kernel<I>(...); });
template <class Body>
auto with_isa(Body&& body) {
  switch (current_isa()) {
#if defined(__x86_64__)
    case Isa::avx512:
      return body.template operator()<Isa::avx512>();
    case Isa::avx2:
      return body.template operator()<Isa::avx2>();
#elif defined(__aarch64__)
    case Isa::i8mm:
      return body.template operator()<Isa::i8mm>();
    case Isa::neon:
      return body.template operator()<Isa::neon>();
#endif
    default:
      return body.template operator()<Isa::portable>();
  }
}

}  // namespace edgespec
