// Biases and bans that depend on the tokens so far.
#pragma once

#include <cstdint>
#include <limits>
#include <span>
#include <utility>
#include <vector>

namespace kvd {

inline constexpr float kRuledOut = -std::numeric_limits<float>::infinity();

struct Bias {
  int32_t token;
  float amount;
};

// It never changes, so samplers and threads can share one.
class Rule {
 public:
  virtual ~Rule() = default;
  // Adds to `biases` those for the token that follows `tokens`.
  virtual void apply(std::span<const int32_t> tokens, std::vector<Bias>& biases) const = 0;
};

// Biases the last token of each phrase, wherever the rest of that phrase has just come.
class PhraseBias final : public Rule {
 public:
  using Phrase = std::pair<std::vector<int32_t>, float>;

  explicit PhraseBias(const std::vector<Phrase>& phrases);
  void apply(std::span<const int32_t> tokens, std::vector<Bias>& biases) const override;

 private:
  struct Entry {
    std::vector<int32_t> before;  // the nearest first
    Bias bias;
  };
  std::vector<Entry> entries_;  // sorted by `before`
};

// Bans each token that would end a second run of the same `size` tokens.
class NoRepeat final : public Rule {
 public:
  explicit NoRepeat(size_t size);
  void apply(std::span<const int32_t> tokens, std::vector<Bias>& biases) const override;

 private:
  size_t size_;
};

// Bans tokens at one position.
class BanAt final : public Rule {
 public:
  BanAt(size_t position, std::vector<int32_t> banned)
      : position_(position), banned_(std::move(banned)) {}
  void apply(std::span<const int32_t> tokens, std::vector<Bias>& biases) const override;

 private:
  size_t position_;
  std::vector<int32_t> banned_;
};

}  // namespace kvd
