// Runs the graphs that kvdecode builds. Each cache's one buffer is bound as both past and present,
// and a page table says which parts of it belong to each row.
#pragma once

#include <string>

#include "runner/graph.h"
#include "runner/runner.h"

namespace kvd {

// One cache input of a graph, the output that continues it, and the shape of one page of it.
struct CacheSpec {
  std::string past;
  std::string present;
  ort::Type type;
  std::vector<Index> shape;
};

// What a GPU's attention needs beyond the CPU's.
struct GpuPaging {
  Index page_tokens;
  Index max_length;
  Index max_batch;
  bool bounds;  // the graph takes attention_metadata
};

class PagedRunner : public Runner {
 public:
  PagedRunner(std::shared_ptr<Graph> graph, std::vector<CacheSpec> caches, Sizes sizes,
              std::optional<GpuPaging> gpu);

 private:
  bool forward(std::span<const Row> rows) override;

  std::shared_ptr<Graph> graph_;
  std::vector<CacheSpec> specs_;
  std::optional<GpuPaging> gpu_;
  std::vector<ort::Value> values_;
  ort::Bindings pasts_;
  ort::Bindings presents_;
};

}  // namespace kvd
