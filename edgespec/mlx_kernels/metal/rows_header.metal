// What the kernels for exact rows share. Every multiply that meets an add is an explicit fma, so that the compiler
// cannot round one variant of a kernel differently from another.

#define ES_UNROLL _Pragma("clang loop unroll(full)")

constant int ES_TILE = 8;  // the side of a SIMD-group matrix

// A product sums each output in ES_CHAINS chains, which take turns at blocks of ES_BLOCK inputs and are then added in
// order. Within a block, phase p of 8 takes the inputs p, p + 8, ... p + 56, in that order.
constant int ES_CHAINS = 8;
constant int ES_BLOCK = 64;
constant int ES_OUTPUTS = 32;  // of one threadgroup

constant int ES_CHUNK = 256;  // keys; chunk c of attention holds the positions from c * ES_CHUNK on
constant float ES_LOWEST = -1e30f;  // the peak of a row that has seen no key; finite, so that differences are numbers

// Of each 8 x 8 matrix, a lane holds two neighbouring elements of one row.
inline int es_lane_row(int lane) { return (lane / 4 & 4) + lane / 2 % 4; }
inline int es_lane_column(int lane) { return (lane / 4 & 2) * 2 + lane % 2 * 2; }

// sums += left x right, where each argument is this lane's two elements.
inline void es_multiply(thread float* sums, float left0, float left1, float right0, float right1) {
  metal::simdgroup_matrix<float, 8, 8> left, right, before, after;
  left.thread_elements()[0] = left0;
  left.thread_elements()[1] = left1;
  right.thread_elements()[0] = right0;
  right.thread_elements()[1] = right1;
  before.thread_elements()[0] = sums[0];
  before.thread_elements()[1] = sums[1];
  simdgroup_multiply_accumulate(after, left, right, before);
  sums[0] = after.thread_elements()[0];
  sums[1] = after.thread_elements()[1];
}

// Codes follow each other from the lowest bit on. Those of 3, 5 or 6 bits straddle words, but eight fill whole bytes.
template <int BITS>
inline uint es_code(const device uint* words, int start, int at) {
  const uint mask = (1u << BITS) - 1u;
  if (32 % BITS == 0) {
    const int per_word = 32 / BITS;
    return ((words + start / per_word)[at / per_word] >> (at % per_word * BITS)) & mask;
  }
  const device uchar* bytes = (const device uchar*)words + start / 8 * BITS;
  const int byte = at * BITS / 8, shift = at * BITS % 8;
  uint both = bytes[byte];
  if (shift + BITS > 8) both |= uint(bytes[byte + 1]) << 8;
  return (both >> shift) & mask;
}

// Weight `start + at` of a flattened matrix. `at` is a constant once loops are unrolled, so neighbours share loads.
// `start` is a multiple of 8, and of a power of two that is greater than `at`.
template <int BITS, int GROUP, typename T>
inline float es_weight(const device uint* words, const device T* scales, const device T* biases, int start, int at) {
  uint code = es_code<BITS>(words, start, at);
  return metal::fma(
      float(code), float((scales + start / GROUP)[at / GROUP]), float((biases + start / GROUP)[at / GROUP]));
}

template <int BITS, int GROUP, typename T>
inline float es_weight(const device T* weights, const device T* scales, const device T* biases, int start, int at) {
  return float((weights + start)[at]);
}

// The sum of one output's chains, which lie `stride` apart.
inline float es_total(const threadgroup float* chains, int stride) {
  float total = chains[0];
  ES_UNROLL
  for (int chain = 1; chain < ES_CHAINS; chain++) total += chains[chain * stride];
  return total;
}
