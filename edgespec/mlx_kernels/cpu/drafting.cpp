#include "drafting.h"

#include <algorithm>

namespace edgespec {
namespace {

// What came next when the last tokens were last seen, as in drafters/hints.py.
std::vector<int32_t> hint_after(const std::vector<int32_t>& tokens, ptrdiff_t most) {
  constexpr std::pair<size_t, ptrdiff_t> kLengths[] = {{4, 4}, {2, 3}, {1, 1}};  // tokens that match, and of the hint
  for (const auto& [size, length] : kLengths) {
    if (size >= tokens.size()) continue;
    const auto match = std::find_end(tokens.begin(), tokens.end() - 1, tokens.end() - size, tokens.end());
    if (match == tokens.end() - 1) continue;
    const auto next = match + size;
    return {next, next + std::min({length, most, tokens.end() - next})};
  }
  return {};
}

// The chance that a token is accepted, if those before it are.
float chance_of(const DraftRules& rules, float confidence) {
  const size_t bin = std::ranges::upper_bound(rules.edges, confidence) - rules.edges.begin();
  return std::clamp(confidence + rules.corrections[bin], 0.f, 0.999f);
}

}  // namespace

Draft write_draft(const Stack& stack, Part part, std::vector<int32_t> latest, const DraftRules& rules) {
  const size_t width = stack.head.outputs, most = rules.rows.size();
  Draft draft;
  for (float survival = 1;;) {
    const auto hint = hint_after(latest, most - draft.tokens.size() - 1);
    std::vector<int32_t> rows(latest.end() - part.rows, latest.end());
    rows.insert(rows.end(), hint.begin(), hint.end());
    const Scratch<float> logits((1 + hint.size()) * width);
    Part hinted = part;
    hinted.tokens = rows.data(), hinted.rows = rows.size(), hinted.scored = 1 + hint.size();
    run(stack, {{hinted}, {}, logits.get()});
    part.position += part.rows, part.rows = 1;

    for (size_t row = 0;; ++row, ++part.position) {
      const auto [drawn, confidence] = draw_token(logits.get() + row * width, rules.rows[draft.tokens.size()]);
      const int token = std::max(drawn, 0);  // a row that failed is only a poor guess
      latest.push_back(token), draft.tokens.push_back(token), draft.confidence.push_back(confidence);
      survival *= chance_of(rules, confidence);
      if (draft.tokens.size() == most || std::ranges::count(rules.end_tokens, token) ||
          confidence < rules.least_confidence || survival <= rules.floors[draft.tokens.size()]) {
        return draft;
      }
      if (row == hint.size() || token != hint[row]) break;
    }
  }
}

}  // namespace edgespec
