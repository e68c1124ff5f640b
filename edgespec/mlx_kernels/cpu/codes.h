// Where the codes of a block lie in its packed words.
//
// A step is four codes, which the kernels want as the bytes of one word. Codes of 2, 4 or 8 bits share bytes: byte i
// of a 4-bit word holds codes i and i + 4. Other codes are cut in two such parts, 6 bits in 4 and 2 for example, and
// the words of the high parts follow those of the low.
#pragma once

#include <bit>
#include <cstdint>

namespace edgespec {

constexpr int kSteps = 8;  // in a block

// Some bits of each byte of one word.
struct Field {
  int word, shift;
  uint32_t mask;  // before the shift

  constexpr Field(int first_word, int bits, int step)
      : word(first_word + step * bits / 8), shift(step * bits % 8), mask(((1u << bits) - 1) * 0x01010101u) {}
};

template <int Bits>
struct Codes {
  static constexpr int kLow = std::bit_floor(unsigned(Bits)), kHigh = Bits - kLow;

  // `Word` is one word, or a vector of those of several outputs.
  template <class Word>
  [[gnu::always_inline]] static Word get(const Word (&words)[Bits], int step) {
    const Field low(0, kLow, step), high(kLow, kHigh, step);
    Word codes = words[low.word] >> low.shift & low.mask;
    if constexpr (kHigh > 0) {
      const Word word = words[high.word];
      codes |= (high.shift > kLow ? word >> (high.shift - kLow) : word << (kLow - high.shift)) & high.mask << kLow;
    }
    return codes;
  }

  // Into words that began as zeros.
  [[gnu::always_inline]] static void put(uint32_t (&words)[Bits], int step, uint32_t codes) {
    const Field low(0, kLow, step), high(kLow, kHigh, step);
    words[low.word] |= (codes & low.mask) << low.shift;
    if constexpr (kHigh > 0) words[high.word] |= (codes >> kLow & high.mask) << high.shift;
  }
};

// with_bits(bits, [&]<int Bits> { ... });
template <class Body>
void with_bits(int bits, Body&& body) {
  if (bits == 2) body.template operator()<2>();
  if (bits == 3) body.template operator()<3>();
  if (bits == 4) body.template operator()<4>();
  if (bits == 5) body.template operator()<5>();
  if (bits == 6) body.template operator()<6>();
  if (bits == 8) body.template operator()<8>();
}

}  // namespace edgespec
