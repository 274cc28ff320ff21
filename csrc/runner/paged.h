// Runs the graphs that kvdecode builds. Each layer's one buffer is bound as both past and present,
// and a page table says which parts of it belong to each row.
#pragma once

#include "ops/domain.h"
#include "ort/session.h"
#include "ort/tensor.h"
#include "runner/runner.h"

namespace kvd {

class PagedRunner : public Runner {
 public:
  PagedRunner(const ort::SessionSettings& settings, std::vector<CacheSpec> caches, Index pages,
              Index vocab_size, Index max_results);

  std::span<std::byte> page(size_t cache, Index number) override;

 private:
  void forward(std::span<const Row> rows) override;

  ops::Domain domain_;
  ort::Session session_;
  std::vector<CacheSpec> caches_;
  Index pages_;
  std::vector<std::span<std::byte>> buffers_;
  std::vector<ort::Value> values_;
  ort::Bindings pasts_;
  ort::Bindings presents_;
};

}  // namespace kvd
