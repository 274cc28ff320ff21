#include "sampling/rules.h"

#include <algorithm>

#include "base/error.h"

namespace kvd {

PhraseBias::PhraseBias(const std::vector<Phrase>& phrases) {
  entries_.reserve(phrases.size());
  for (const auto& [tokens, amount] : phrases) {
    require(!tokens.empty(), Fault::request, "A phrase has no tokens.");
    entries_.push_back({{tokens.rbegin() + 1, tokens.rend()}, {tokens.back(), amount}});
  }
  std::ranges::sort(entries_, {}, &Entry::before);
}

// Walks back from the last token. The entries that still match are a range, the shortest first.
void PhraseBias::apply(std::span<const int32_t> tokens, std::vector<Bias>& biases) const {
  std::span<const Entry> matching = entries_;
  for (size_t depth = 0; !matching.empty(); ++depth) {
    while (!matching.empty() && matching.front().before.size() == depth) {
      biases.push_back(matching.front().bias);
      matching = matching.subspan(1);
    }
    if (depth == tokens.size()) return;
    const auto next = std::ranges::equal_range(matching, tokens[tokens.size() - 1 - depth], {},
                                               [&](const Entry& e) { return e.before[depth]; });
    matching = {next.begin(), next.end()};
  }
}

NoRepeat::NoRepeat(size_t size) : size_(size) {
  require(size > 0, Fault::request, "An n-gram has no tokens.");
}

// Searches for the last `size - 1` tokens by Knuth-Morris-Pratt: one pass, whatever the size.
void NoRepeat::apply(std::span<const int32_t> tokens, std::vector<Bias>& biases) const {
  if (tokens.size() < size_) return;
  const auto tail = tokens.last(size_ - 1);
  std::vector<size_t> border(size_, 0);
  const auto advance = [&](size_t matched, int32_t token) {
    while (matched > 0 && (matched == tail.size() || tail[matched] != token)) {
      matched = border[matched];
    }
    return matched < tail.size() && tail[matched] == token ? matched + 1 : matched;
  };
  for (size_t i = 1; i < tail.size(); ++i) border[i + 1] = advance(border[i], tail[i]);

  size_t matched = 0;
  for (const int32_t token : tokens) {
    if (matched == tail.size()) biases.push_back({token, kRuledOut});
    matched = advance(matched, token);
  }
}

void BanAt::apply(std::span<const int32_t> tokens, std::vector<Bias>& biases) const {
  if (tokens.size() != position_) return;
  for (const int32_t token : banned_) biases.push_back({token, kRuledOut});
}

}  // namespace kvd
