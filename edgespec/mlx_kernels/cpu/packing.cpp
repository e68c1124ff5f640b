// Moving quantized weights between MLX's layout and the packed one.
#include <algorithm>
#include <cstring>

#include "matrix.h"
#include "threads.h"

namespace edgespec {
namespace {

// In MLX's words the codes follow each other, from the lowest bit on, and may straddle two words.
template <int Bits>
struct Stream {
  static constexpr uint32_t kMask = (1 << Bits) - 1;

  [[gnu::always_inline]] static uint32_t get(const uint32_t (&words)[Bits], int step) {
    const int word = step * 4 * Bits / 32, shift = step * 4 * Bits % 32;
    uint32_t four = words[word] >> shift, codes = 0;
    if (shift + 4 * Bits > 32) four |= uint64_t(words[word + 1]) << (32 - shift);
    for (int i = 0; i < 4; ++i) codes |= (four >> i * Bits & kMask) << i * 8;
    return codes;
  }

  [[gnu::always_inline]] static void put(uint32_t (&words)[Bits], int step, uint32_t codes) {
    const int word = step * 4 * Bits / 32, shift = step * 4 * Bits % 32;
    uint32_t four = 0;
    for (int i = 0; i < 4; ++i) four |= (codes >> i * 8 & kMask) << i * Bits;
    words[word] |= four << shift;
    if (shift + 4 * Bits > 32) words[word + 1] |= uint64_t(four) >> (32 - shift);
  }
};

// One block of a panel, with a word of every output side by side so that the compiler takes several at once.
template <int Bits>
using Tile = uint32_t[Bits][kPanel];

template <int Bits, class From, class To>
void rearrange(Tile<Bits>& tile) {
  if constexpr (Bits == 8) return;
  for (int lane = 0; lane < kPanel; ++lane) {
    uint32_t from[Bits], to[Bits] = {};
    for (int word = 0; word < Bits; ++word) from[word] = tile[word][lane];
#pragma GCC unroll 8
    for (int step = 0; step < kSteps; ++step) To::put(to, step, From::get(from, step));
    for (int word = 0; word < Bits; ++word) tile[word][lane] = to[word];
  }
}

int lanes_of(const Matrix& matrix, int panel) { return std::min(kPanel, matrix.outputs - panel * kPanel); }

uint32_t* plain_codes(const Matrix& matrix, const Unpacked& plain, int output, int block) {
  return plain.codes + (size_t(output) * matrix.blocks() + block) * matrix.bits;
}

template <int Bits>
void pack_block(const Unpacked& from, const Matrix& to, int panel, int block) {
  Tile<Bits> tile = {};
  for (int lane = 0, lanes = lanes_of(to, panel); lane < lanes; ++lane) {
    const uint32_t* words = plain_codes(to, from, panel * kPanel + lane, block);
    for (int word = 0; word < Bits; ++word) tile[word][lane] = words[word];
  }
  rearrange<Bits, Stream<Bits>, Codes<Bits>>(tile);
  for (int word = 0; word < Bits; ++word) {
    std::copy_n(tile[word], kPanel, to.codes_at(panel, block) + word * to.plane_size());
  }
}

template <int Bits>
void unpack_block(const Matrix& from, const Unpacked& to, int panel, int block) {
  Tile<Bits> tile;
  for (int word = 0; word < Bits; ++word) {
    std::copy_n(from.codes_at(panel, block) + word * from.plane_size(), kPanel, tile[word]);
  }
  rearrange<Bits, Codes<Bits>, Stream<Bits>>(tile);
  for (int lane = 0, lanes = lanes_of(from, panel); lane < lanes; ++lane) {
    uint32_t* words = plain_codes(from, to, panel * kPanel + lane, block);
    for (int word = 0; word < Bits; ++word) words[word] = tile[word][lane];
  }
}

// Calls the visitor with each packed factor of a panel, its unpacked counterpart and their size.
template <class Visit>
void pair_factors(const Matrix& matrix, const Unpacked& plain, int panel, Visit visit) {
  const int groups = matrix.groups(), lanes = lanes_of(matrix, panel);
  for (int group = 0; group < groups; ++group) {
    const size_t first = (size_t(panel) * groups + group) * kPanel;
    for (int lane = 0; lane < lanes; ++lane) {
      const size_t index = size_t(panel * kPanel + lane) * groups + group;
      if (matrix.exponents) {
        visit(matrix.exponents + first + lane, plain.exponents + index, 1);
      } else {
        const Numbers scale = matrix.weights + (2 * first + lane);
        visit(scale.data, (plain.scales + index).data, size_of(scale.format));
        visit((scale + kPanel).data, (plain.biases + index).data, size_of(scale.format));
      }
    }
  }
}

void copy_number(void* to, const void* from, size_t size) {
  size == 4 ? std::memcpy(to, from, 4) : size == 2 ? std::memcpy(to, from, 2) : std::memcpy(to, from, 1);
}

// Each plane ends in padding, and the last panel may have spare lanes.
void clear_padding(const Matrix& matrix) {
  for (int plane = 0; plane < matrix.bits; ++plane) {
    uint32_t* codes = matrix.codes + plane * matrix.plane_size();
    std::fill(codes + size_t(matrix.panels()) * matrix.blocks() * kPanel, codes + matrix.plane_size(), 0);
  }
  const size_t count = size_t(matrix.groups()) * kPanel, last = (matrix.panels() - 1) * count;
  if (matrix.exponents) {
    std::memset(matrix.exponents + last, 0, count);
  } else {
    std::memset((matrix.weights + 2 * last).data, 0, 2 * count * size_of(matrix.weights.format));
  }
}

}  // namespace

void pack(const Unpacked& from, const Matrix& to) {
  clear_padding(to);
  parallel_for(to.panels(), [&](int panel) {
    with_bits(to.bits, [&]<int Bits> {
      for (int block = 0; block < to.blocks(); ++block) pack_block<Bits>(from, to, panel, block);
    });
    pair_factors(to, from, panel, [](void* packed, void* plain, size_t size) { copy_number(packed, plain, size); });
  });
}

void unpack(const Matrix& from, const Unpacked& to) {
  parallel_for(from.panels(), [&](int panel) {
    with_bits(from.bits, [&]<int Bits> {
      for (int block = 0; block < from.blocks(); ++block) unpack_block<Bits>(from, to, panel, block);
    });
    pair_factors(from, to, panel, [](void* packed, void* plain, size_t size) { copy_number(plain, packed, size); });
  });
}

}  // namespace edgespec
