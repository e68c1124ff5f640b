// The sampler; plain.py says what it means. One thread takes each row.
#include "sampling.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "extension.h"
#include "threads.h"

namespace edgespec {
namespace {

constexpr int kNotFinite = -1, kNoToken = -2;
constexpr uint32_t kConfidence = 1, kIds = 2, kTopP = 4, kProbes = 8, kCandidates = 16;
constexpr uint32_t kLastColumn = 0xffffff, kMostBits = 0x7fffff;
constexpr float kMostNoise = 17;

// A row of SampleCall.table.
struct RowSettings {
  float temperature, top_p, log_min_p;
  int32_t top_k, width;
  uint32_t options, key_low, key_high;
};

uint32_t mix(uint32_t value) {
  value = (value ^ value >> 16) * 0x7feb352d;
  value = (value ^ value >> 15) * 0x846ca68b;
  return value ^ value >> 16;
}

float gumbel(uint32_t bits) { return -std::log(-std::log((bits + 0.5f) * 0x1p-23f)); }

// More than gumbel(bits), and far cheaper: the noise is below -log(1 - uniform).
float gumbel_bound(uint32_t bits) { return 0.7f * (24 - std::bit_width(kMostBits - bits)); }

// 56 bits that order tokens by logit, and equal logits by column, the first highest.
uint64_t rank_of(float logit, int column) {
  const uint32_t bits = std::bit_cast<uint32_t>(logit + 0.0f);  // the sum turns -0 into 0
  return uint64_t(bits ^ (uint32_t(int32_t(bits) >> 31) | 0x80000000)) << 24 | (kLastColumn - column);
}

int column_of(uint64_t rank) { return kLastColumn - (rank & kLastColumn); }

// Each thread keeps one of these, so that its memory is not mapped afresh for every token.
class RowSampler {
 public:
  // Finds the best token and, unless the row fails, draws.
  void sample(Numbers logits, const RowSettings& settings, const int32_t* ids) {
    settings_ = settings, ids_ = ids;
    const int blocks = ceil_div(settings.width, kSampleBlock);
    peaks_.resize(blocks), values_.resize(blocks * kSampleBlock), weights_.resize(blocks * kSampleBlock);
    with_isa([&]<Isa I> { find_peaks<I>(logits, settings.width, values_.data(), peaks_.data()); });
    best_ = drawn_ = argmax();
    peak_ = values_[best_];
    cut_ = rank_of(peak_, best_);
    mass_ = weights_[best_] = 1;

    const bool greedy = settings.temperature == 0;
    if (greedy) settings_.temperature = 1;
    if (!sound() || (greedy && !(settings.options & kConfidence))) return;
    mass_ = with_isa(
        [&]<Isa I> { return weigh<I>(values_.data(), blocks, peak_, settings_.temperature, weights_.data()); });
    if (!greedy) filter(), draw();
  }

  int token() const { return token_at(drawn_); }
  int best() const { return token_at(best_); }
  float confidence() const { return sound() ? weights_[drawn_] / mass_ : 0; }

  int second() {
    if (!sound()) return kNoToken;
    const int block = best_ / kSampleBlock;
    values_[best_] = -INFINITY;
    peaks_[block] = values_[argmax_in(block)];
    const int column = argmax();
    const bool exists = values_[column] > -INFINITY;
    values_[best_] = peaks_[block] = peak_;
    return exists ? id_of(column) : kNoToken;
  }

  bool keeps_column(int column) const {
    if (!sound() || column < 0 || column >= settings_.width) return false;
    const float value = values_[column];
    return value > -INFINITY && rank_of(value, column) >= cut_ && scaled(value) >= settings_.log_min_p;
  }

  bool keeps_token(int token) const {
    if (!ids_) return keeps_column(token);
    for (int column = 0; column < settings_.width; column++) {
      if (ids_[column] == token && keeps_column(column)) return true;
    }
    return false;
  }

 private:
  bool sound() const { return std::isfinite(peak_); }
  int id_of(int column) const { return ids_ ? ids_[column] : column; }
  int token_at(int column) const { return sound() ? id_of(column) : peak_ > 0 ? kNotFinite : kNoToken; }
  float scaled(float value) const { return (value - peak_) / settings_.temperature; }
  uint32_t noise_bits(int column) const {
    return mix(mix(id_of(column) ^ settings_.key_low) + settings_.key_high) >> 9;
  }

  int argmax_in(int block) const {
    const auto start = values_.begin() + block * kSampleBlock;
    return std::max_element(start, start + kSampleBlock) - values_.begin();
  }

  int argmax() const { return argmax_in(std::ranges::max_element(peaks_) - peaks_.begin()); }

  // Leaves in the shortlist every candidate that can be drawn, and in `mass_` the weight of all candidates.
  void filter() {
    const float top_p = settings_.top_p, log_min_p = settings_.log_min_p;
    const int top_k = settings_.top_k, width = settings_.width;
    const auto weight = [&](uint64_t rank) { return weights_[column_of(rank)]; };
    const auto listed_mass = [&] {
      return std::transform_reduce(shortlist_.begin(), shortlist_.end(), 0.0, std::plus(), weight);
    };
    cut_ = 0;
    if (top_k < width) {
      list([least = least_of_top(top_k)](float value) { return value >= least; });
      cut_at(top_k, [](uint64_t) { return 1; });
      mass_ = listed_mass();
    } else if (top_p < 1 || log_min_p > -INFINITY) {
      // All tokens below the second bound weigh less together than top-p leaves out.
      list_from(std::max(log_min_p, std::log(0.99f * std::max(1 - top_p, 0.0f) / width)));
    } else {
      return list_from(gumbel(noise_bits(best_)) - kMostNoise);
    }
    if (top_p < 1) cut_at(top_p * float(mass_), weight);
    if (log_min_p > -INFINITY) std::erase_if(shortlist_, [&](uint64_t rank) { return !keeps_column(column_of(rank)); });
    mass_ = listed_mass();
  }

  // A logit that at least `count` tokens reach, since that many blocks do.
  float least_of_top(size_t count) const {
    if (count > peaks_.size()) return -INFINITY;
    std::vector<float> peaks = peaks_;
    std::ranges::nth_element(peaks, peaks.begin() + count - 1, std::greater());
    return peaks[count - 1];
  }

  void list_from(float least) {
    list([&](float value) { return scaled(value) >= least; });
  }

  void list(auto good_enough) {
    shortlist_.clear();
    for (size_t block = 0; block < peaks_.size(); block++) {
      if (!good_enough(peaks_[block])) continue;
      uint64_t ranks[kSampleBlock];
      int count = 0;
      for (size_t column = block * kSampleBlock; column < (block + 1) * kSampleBlock; column++) {
        ranks[count] = rank_of(values_[column], column);
        count += good_enough(values_[column]) & (values_[column] > -INFINITY);
      }
      shortlist_.insert(shortlist_.end(), ranks, ranks + count);
    }
  }

  // Keeps the fewest best tokens whose amounts reach `need`. The last of them is found a byte at a time.
  void cut_at(double need, auto amount) {
    contenders_ = shortlist_;
    for (int shift = 48; contenders_.size() > 1; shift -= 8) {
      double bins[256] = {};
      for (uint64_t rank : contenders_) bins[rank >> shift & 0xff] += amount(rank);
      uint64_t found = 0;
      double before = 0, passed = 0;
      for (int bin = 255; bin >= 0 && (passed < need || passed == 0); passed += bins[bin--]) {
        if (bins[bin] > 0) found = bin, before = passed;
      }
      need -= before;
      keep(contenders_, [&](uint64_t rank) { return (rank >> shift & 0xff) == found; });
    }
    cut_ = contenders_[0];
    keep(shortlist_, [&](uint64_t rank) { return rank >= cut_; });
  }

  // Unlike erase_if, this has no branch to mispredict.
  static void keep(std::vector<uint64_t>& ranks, auto wanted) {
    size_t count = 0;
    for (uint64_t rank : ranks) ranks[count] = rank, count += wanted(rank);
    ranks.resize(count);
  }

  void draw() {
    float highest = gumbel(noise_bits(best_));
    for (uint64_t rank : shortlist_) {
      const int column = column_of(rank);
      const float base = scaled(values_[column]);
      const uint32_t bits = noise_bits(column);
      if (base + gumbel_bound(bits) < highest) continue;
      const float score = base + gumbel(bits);
      if (score > highest || (score == highest && column < drawn_)) highest = score, drawn_ = column;
    }
  }

  RowSettings settings_;
  const int32_t* ids_;
  std::vector<float> values_, weights_, peaks_;
  std::vector<uint64_t> shortlist_, contenders_;  // ranks
  int best_, drawn_;                              // columns
  float peak_;
  double mass_;
  uint64_t cut_;  // the lowest rank that top-k and top-p keep
};

// Takes SampleCall.inputs and gives the fields of Samples.
std::vector<mx::array> sample(std::vector<mx::array> inputs, bool candidates) {
  require(inputs.size() == 5 && inputs[0].ndim() == 2, "sample takes logits and four more arrays");
  const int rows = inputs[0].shape(0), columns = inputs[0].shape(1);
  require(inputs[1].nbytes() == rows * sizeof(RowSettings), "sample needs settings for each row");
  const Result ints{{rows}, mx::int32}, floats{{rows}, mx::float32};
  const Result mask{candidates ? inputs[0].shape() : mx::Shape{1}, mx::bool_};

  return lazy("Sample", inputs, {ints, ints, floats, ints, ints, mask}, [=](const Buffers& in, const Buffers& out) {
    parallel_for(rows, [&](int row) {
      thread_local RowSampler sampler;
      const ptrdiff_t start = ptrdiff_t(row) * columns;
      RowSettings settings = in[1].as<RowSettings>()[row];
      if (settings.options & kTopP) settings.top_p = std::fmax(in[3].as<float>()[row], 0.0f);
      sampler.sample(in[0].numbers() + start, settings, settings.options & kIds ? in[2].as<int>() : nullptr);

      out[0].as<int>()[row] = sampler.token();
      out[1].as<int>()[row] = sampler.best();
      out[2].as<float>()[row] = sampler.confidence();
      if (settings.options & kProbes) {
        out[3].as<int>()[row] = sampler.second();
        out[4].as<int>()[row] = sampler.keeps_token(in[4].as<int>()[row]);
      }
      if (settings.options & kCandidates) {
        for (int column = 0; column < columns; column++)
          out[5].as<bool>()[start + column] = sampler.keeps_column(column);
      }
    });
  });
}

const Bindings bindings([](nb::module_& m) { m.def("sample", &sample); });

}  // namespace

}  // namespace edgespec
