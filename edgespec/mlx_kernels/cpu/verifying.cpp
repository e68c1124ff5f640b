// The verifier; plain.py says what it means.
#include <algorithm>
#include <span>

#include "extension.h"

namespace edgespec {
namespace {

constexpr int kGreedy = 0, kTopP = 2, kAcceptAll = 4;

// A row of VerifyCall.claims, up to its end tokens.
struct Claim {
  int first_draft, first_row, length, strategy, window, budget, paused;
};
constexpr int kClaimWords = sizeof(Claim) / sizeof(int);

// Fills a row of Verdicts.table, which starts as zeros.
void judge(const Claim& claim, std::span<const int> end_tokens, const Buffers& in, int* verdict) {
  const int* drafts = in[0].as<int>() + claim.first_draft;
  const auto rows = [&](int input) { return in[input].as<int>() + claim.first_row; };
  const int *best = rows(2), *second = rows(3), *probed = rows(4);
  const int* own = claim.strategy % kAcceptAll == kGreedy ? best : rows(1);

  const auto passes = [&](int step) {
    if (step == claim.length || drafts[step] < 0 || own[step] < 0) return false;
    if (claim.strategy >= kAcceptAll) return true;
    if (claim.strategy != kTopP) return drafts[step] == own[step];
    const int end = step + 1 + claim.window;
    return probed[step] || (drafts[step] == second[step] && end <= claim.length &&
                            std::equal(drafts + step + 1, drafts + end, best + step + 1));
  };

  int &count = verdict[0], &accepted = verdict[1], &ended = verdict[2];
  ended = claim.budget == 0;
  while (!claim.paused && !ended && count == accepted) {
    const int token = passes(count) ? drafts[accepted++] : own[count];
    verdict[3 + count++] = token;
    ended = token < 0 || count == claim.budget || std::ranges::count(end_tokens, token);
  }
}

// Takes the fields of VerifyCall.
mx::array verify(const mx::array& drafts, const mx::array& tokens, const mx::array& best, const mx::array& second,
                 const mx::array& probed, const mx::array& claims, int longest) {
  require(claims.ndim() == 2 && claims.shape(1) >= kClaimWords, "verify needs a table of claims");
  const int sequences = claims.shape(0), words = claims.shape(1), width = longest + 4;
  const auto kernel = [=](const Buffers& in, const Buffers& out) {
    std::fill_n(out[0].as<int>(), sequences * width, 0);
    for (int sequence = 0; sequence < sequences; sequence++) {
      const int* row = in[5].as<int>() + sequence * words;
      judge(*reinterpret_cast<const Claim*>(row), {row + kClaimWords, row + words}, in,
            out[0].as<int>() + sequence * width);
    }
  };
  return lazy("Verify", {drafts, tokens, best, second, probed, claims}, {{{sequences, width}, mx::int32}}, kernel)[0];
}

const Bindings bindings([](nb::module_& m) { m.def("verify", &verify); });

}  // namespace
}  // namespace edgespec
