// What sample.metal is built from. MLX's preamble opens namespace metal, so every name here has a prefix.
// A function that takes an EsGroup must be called by all 256 threads together.

constant uint ES_THREADS = 256;
constant uint ES_SIMD_GROUPS = ES_THREADS / 32;
constant uint ES_LAST_COLUMN = 0xFFFFFFu;
constant float ES_UNIT_WEIGHT = 2147483648.0f;  // weights are summed as integers, whose order does not matter

constant int ES_NOT_FINITE = -1;
constant int ES_NO_TOKEN = -2;

// The bits of a row's options.
constant uint ES_CONFIDENCE = 1;
constant uint ES_IDS = 2;
constant uint ES_TOP_P = 4;
constant uint ES_PROBES = 8;
constant uint ES_CANDIDATES = 16;

struct EsGroup {
  uint member;                    // this thread's index
  threadgroup uint* slots;        // [2, ES_SIMD_GROUPS]
  threadgroup atomic_uint* bins;  // [2, ES_THREADS]: the low and high words of a histogram
};

struct EsPick {
  float value;
  uint index;
};

struct EsSums {
  float before;  // over the threads before this one
  float total;
};

// This thread's share of the columns that may pass the filters. Its i-th is columns[i * ES_THREADS].
template <typename T>
struct EsShortlist {
  const device T* logits;
  device uint* columns;
  uint count;
  float peak;
  float temperature;
};

inline uint es_mix(uint value) {
  value = (value ^ (value >> 16)) * 0x7FEB352Du;
  value = (value ^ (value >> 15)) * 0x846CA68Bu;
  return value ^ (value >> 16);
}

inline uint es_noise_bits(uint key_low, uint key_high, uint id) { return es_mix(es_mix(id ^ key_low) + key_high) >> 9; }

inline float es_gumbel(uint bits) {
  float unit = (float(bits) + 0.5f) / 8388608.0f;
  return -metal::precise::log(-metal::precise::log(unit));
}

// 56 bits that order tokens by logit, and equal logits by column, the first highest.
inline ulong es_rank(float logit, uint column) {
  uint bits = logit == 0.0f ? 0u : as_type<uint>(logit);
  uint ordered = (bits >> 31) != 0u ? ~bits : bits | 0x80000000u;
  return (ulong(ordered) << 24) | ulong(ES_LAST_COLUMN - column);
}

inline bool es_beats(EsPick one, EsPick other) {
  return one.value > other.value || (one.value == other.value && one.index < other.index);
}

// The highest value of the group, with the lowest index that has it.
inline EsPick es_best(EsGroup group, EsPick own) {
  float value = simd_max(own.value);
  uint index = simd_min(own.value == value ? own.index : ES_LAST_COLUMN);
  if (group.member % 32 == 0) {
    group.slots[group.member / 32] = as_type<uint>(value);
    group.slots[ES_SIMD_GROUPS + group.member / 32] = index;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  EsPick best = {-INFINITY, ES_LAST_COLUMN};
  for (uint i = 0; i < ES_SIMD_GROUPS; i++) {
    EsPick other = {as_type<float>(uint(group.slots[i])), group.slots[ES_SIMD_GROUPS + i]};
    if (es_beats(other, best)) best = other;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  return best;
}

inline EsSums es_sums(EsGroup group, float own) {
  EsSums sums = {simd_prefix_exclusive_sum(own), 0.0f};
  if (group.member % 32 == 31) group.slots[group.member / 32] = as_type<uint>(sums.before + own);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  for (uint i = 0; i < ES_SIMD_GROUPS; i++) {
    if (i == group.member / 32) sums.before += sums.total;
    sums.total += as_type<float>(uint(group.slots[i]));
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  return sums;
}

template <typename T>
inline float es_scaled(EsShortlist<T> list, uint column) {
  return (float(list.logits[column]) - list.peak) / list.temperature;
}

// The weight of the listed tokens from rank `cut` up.
template <typename T>
inline float es_mass(EsGroup group, EsShortlist<T> list, ulong cut) {
  float mass = 0.0f;
  for (uint i = 0; i < list.count; i++) {
    uint column = list.columns[i * ES_THREADS];
    if (es_rank(float(list.logits[column]), column) >= cut) mass += metal::precise::exp(es_scaled(list, column));
  }
  return es_sums(group, mass).total;
}

// The rank at which the best listed tokens from `cut` up reach `need`, in weight or else in number; or the lowest rank,
// if they never do. It is found a byte at a time, from a histogram in which each thread looks after one bin.
template <typename T>
inline ulong es_cut(EsGroup group, EsShortlist<T> list, ulong cut, float need, bool by_weight) {
  uint own_byte = ES_THREADS - 1 - group.member;
  ulong found = 0;
  for (int shift = 48; shift >= 0; shift -= 8) {
    atomic_store_explicit(group.bins + own_byte, 0u, memory_order_relaxed);
    atomic_store_explicit(group.bins + ES_THREADS + own_byte, 0u, memory_order_relaxed);
    threadgroup_barrier(mem_flags::mem_threadgroup);

    for (uint i = 0; i < list.count; i++) {
      uint column = list.columns[i * ES_THREADS];
      ulong rank = es_rank(float(list.logits[column]), column);
      if (rank < cut || (rank >> (shift + 8)) != found) continue;
      uint bin = uint(rank >> shift) & 0xFFu;
      uint amount = by_weight ? uint(metal::precise::exp(es_scaled(list, column)) * ES_UNIT_WEIGHT + 0.5f) : 1u;
      uint low = atomic_fetch_add_explicit(group.bins + bin, amount, memory_order_relaxed);
      if (low + amount < low) atomic_fetch_add_explicit(group.bins + ES_THREADS + bin, 1u, memory_order_relaxed);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    float held = float(atomic_load_explicit(group.bins + ES_THREADS + own_byte, memory_order_relaxed)) * 4294967296.0f +
                 float(atomic_load_explicit(group.bins + own_byte, memory_order_relaxed));
    float before = es_sums(group, held).before;
    bool reached = held > 0.0f && (before < need || before == 0.0f);
    EsPick own = {reached ? before : -1.0f, own_byte};
    EsPick last = es_best(group, own);
    need -= last.value;
    found = (found << 8) | ulong(last.index);
  }
  return found;
}
