// A runner owns a model's session and buffers, and runs one step at a time.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "base/numbers.h"
#include "base/platform.h"
#include "ort/abi.h"
#include "sampling/sampler.h"

namespace kvd {

// For one sequence: feed `tokens` at `position`, and give logits for the last `results` of them.
struct Row {
  std::vector<int32_t> tokens;
  Index position;
  std::vector<int32_t> pages;
  Index results;
  const Sampler* sampler;  // draws from the last result, unless it is null
};

// One cache input of a graph, the output that continues it, and the shape of one page of it.
struct CacheSpec {
  std::string past;
  std::string present;
  ort::Type type;
  std::vector<Index> shape;
};

// What a row gives in place of a token when the model's logits are not sound.
inline constexpr int32_t kUnsound = -2;

class Runner {
 public:
  // A step gives at most `max_results` rows of `width` logits.
  Runner(Index width, Index max_results)
      : width_(width), max_results_(max_results), logits_(width * max_results * sizeof(float)) {}
  virtual ~Runner() = default;

  // Returns each row's token, kNoToken where none was drawn, or kUnsound. A step that is repeated
  // gives the same result, so one that fails leaves nothing to undo.
  std::vector<int32_t> step(std::span<const Row> rows);

  // The results of the last step, row after row.
  [[nodiscard]] float* logits() const { return logits_.data<float>(); }
  [[nodiscard]] Index width() const { return width_; }
  [[nodiscard]] Index max_results() const { return max_results_; }

  // How many KV buffers were ever allocated, and their size in all.
  [[nodiscard]] Index kv_allocations() const { return std::ssize(kv_); }
  [[nodiscard]] size_t kv_bytes() const;

  // The memory of one page in one cache.
  virtual std::span<std::byte> page(size_t cache, Index number) = 0;

 protected:
  virtual void forward(std::span<const Row> rows) = 0;

  std::span<std::byte> allocate_kv(size_t size) { return kv_.emplace_back(size).bytes(); }
  [[nodiscard]] std::span<std::byte> logit_memory() const { return logits_.bytes(); }

 private:
  Index width_;
  Index max_results_;
  Reservation logits_;
  std::vector<Reservation> kv_;
};

}  // namespace kvd
