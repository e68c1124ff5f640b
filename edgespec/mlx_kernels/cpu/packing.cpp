// Moving quantized weights between MLX's layout and the packed one.
#include <algorithm>
#include <cstring>

#include "matrix.h"
#include "threads.h"

namespace edgespec {
namespace {

uint32_t swap_bits(uint32_t word, uint32_t mask, int distance) {
  const uint32_t differing = (word ^ word >> distance) & mask;
  return word ^ differing ^ differing << distance;
}
uint32_t swap_middle_bytes(uint32_t word) { return swap_bits(word, 0x0000ff00, 8); }
uint32_t swap_middle_nibbles(uint32_t word) { return swap_bits(word, 0x00f000f0, 4); }

// Calls the visitors with each packed word or number and its unpacked counterpart.
template <class VisitWords, class VisitNumbers>
void pair_up(const Matrix& matrix, const Unpacked& plain, VisitWords visit_words, VisitNumbers visit_numbers) {
  parallel_for(matrix.panels(), [&](int panel) {
    const size_t first = size_t(panel) * kPanel, words = matrix.blocks() * matrix.bits, plane = matrix.plane_size();
    const int bits = matrix.bits;
    const int lanes = std::min<int>(kPanel, matrix.outputs - first), groups = matrix.inputs / matrix.group;
    for (int block = 0; block < matrix.blocks(); ++block) {
      uint32_t *packed = matrix.codes_at(panel, block), *row = plain.codes + first * words + block * bits;
      for (int lane = 0; lane < lanes; ++lane, row += words) {
        for (int word = 0; word < bits; ++word) visit_words(packed[word * plane + lane], row[word]);
      }
    }
    for (int group = 0; group < groups; ++group) {
      const Numbers packed = matrix.scales_at(panel, group);
      for (int lane = 0; lane < lanes; ++lane) {
        visit_numbers(packed + lane, plain.scales + ((first + lane) * groups + group));
        visit_numbers(packed + kPanel + lane, plain.biases + ((first + lane) * groups + group));
      }
    }
  });
}

void copy_number(Numbers to, Numbers from) {
  to.format == Format::f32 ? std::memcpy(to.data, from.data, 4) : std::memcpy(to.data, from.data, 2);
}

}  // namespace

void pack(const Unpacked& from, const Matrix& to) {
  // The last panel may have spare lanes, and each plane ends in padding.
  const int last = to.panels() - 1;
  for (int plane = 0; plane < to.bits; ++plane) {
    std::fill(to.codes_at(last, 0) + plane * to.plane_size(), to.codes + (plane + 1) * to.plane_size(), 0);
  }
  std::fill(static_cast<char*>(to.scales_at(last, 0).data), static_cast<char*>(to.scales_at(last + 1, 0).data), 0);
  pair_up(
      to, from,
      [nibbles = to.bits == 4](uint32_t& packed, uint32_t plain) {
        packed = nibbles ? swap_middle_nibbles(swap_middle_bytes(plain)) : plain;
      },
      [](Numbers packed, Numbers plain) { copy_number(packed, plain); });
}

void unpack(const Matrix& from, const Unpacked& to) {
  pair_up(
      from, to,
      [nibbles = from.bits == 4](uint32_t packed, uint32_t& plain) {
        plain = nibbles ? swap_middle_bytes(swap_middle_nibbles(packed)) : packed;
      },
      [](Numbers packed, Numbers plain) { copy_number(plain, packed); });
}

}  // namespace edgespec
