// Runs the graphs that kvdecode builds. Each cache's one buffer is bound as both past and present,
// and a page table says which parts of it belong to each row.
#pragma once

#include "runner/runner.h"
#include "runner/signature.h"

namespace kvd {

class PagedRunner : public Runner {
 public:
  // The shape of each of the signature's caches is that of one page. With an `owner`, it works on
  // that runner's caches and allocates none. The two must not step at once.
  PagedRunner(signature::Signature signature, Sizes sizes, Index page_tokens, Index max_batch,
              const PagedRunner* owner = nullptr);
  ~PagedRunner() override { device().wait(); }

 private:
  bool forward(std::span<const Row> rows) override;
  [[nodiscard]] bool has_room_after(const Row& row) const override;

  signature::Signature signature_;
  Graph& graph_;
  Index page_tokens_;
  Index max_batch_;
  Index bounds_ = 0;  // how many the graph takes
  std::vector<ort::Value> values_;
  ort::Bindings pasts_;
  ort::Bindings presents_;
};

}  // namespace kvd
