// A runner owns a model's buffers, and runs one step at a time.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/numbers.h"
#include "base/reservation.h"
#include "device/gpu.h"
#include "kernels/thread_pool.h"
#include "runner/graph.h"
#include "sampling/gpu_sampler.h"

namespace kvd {

// The state after so many tokens of a sequence, and the slot that it goes to.
using Save = std::pair<Index, Index>;

// For one sequence: feed `tokens` at `position`, and give logits for the last `results` of them.
struct Row {
  std::vector<int32_t> tokens;
  Index position;
  std::vector<int32_t> pages;
  Index results;
  Sampler* sampler;           // draws from the last result, unless it is null
  Index position_offset = 0;  // is added to the position ids, and moves nothing in the cache
  std::vector<int32_t> window_pages{};  // for caches with a pool of their own; -1 where given back
  Index slot = -1;                      // has the state at `position`, unless that is zeros
  std::vector<Save> saves{};            // in order
  int32_t adapter = 0;                  // its number in the graph, from 1 up; or 0 for none

  [[nodiscard]] bool decodes() const { return tokens.size() == 1 && results == 1; }
};

class Runner {
 public:
  struct Sizes {
    Index pages;
    Index width;             // of a row of logits
    Index max_results;       // in a step
    Index window_pages = 0;  // or 0 if caches with a window use the same pages as the rest
    Index slots = 0;
    Index adapters = 0;
  };

  // On a GPU, it takes the graph over from any earlier runner.
  Runner(Graph& graph, Sizes sizes);
  // Each subclass first waits for the device, where `forward` may still be running.
  virtual ~Runner() = default;

  // Returns each row's token, kNoToken where none was drawn, or kUnsound. A step that is repeated
  // gives the same result, so one that fails leaves nothing to undo.
  //
  // With `ahead`, a GPU may go straight on to feed each row its token, while the caller records
  // them. If the next step has only such rows, it then merely draws. Any other step is unaffected.
  std::vector<int32_t> step(std::span<const Row> rows, bool ahead);
  [[nodiscard]] bool is_ahead() const { return !ahead_.empty(); }

  // The results of the last step, row after row, unless a GPU drew its tokens.
  [[nodiscard]] float* logits() const { return logits_.data<float>(); }
  [[nodiscard]] const Sizes& sizes() const { return sizes_; }

  // Those of the signature, then any of the runner's own, then the states, whose pages are slots.
  [[nodiscard]] size_t caches() const { return caches_.size(); }
  // How many KV buffers were ever allocated, and their size in all.
  [[nodiscard]] Index kv_allocations() const { return kv_allocations_; }
  [[nodiscard]] size_t kv_bytes() const { return kv_bytes_; }

  // One page of one cache. On the host it is the memory itself, else a copy in `copy`.
  std::span<std::byte> read_page(size_t cache, Index number, std::vector<std::byte>& copy);
  void write_page(size_t cache, Index number, std::span<std::byte> bytes);
  void copy_page(Index source, Index target, bool of_windows);

 protected:
  enum class Pool : uint8_t { pages, window_pages, slots };
  struct Pages {
    Device* device;
    Buffer buffer;
    Index page_bytes;
    Pool pool = Pool::pages;

    void commit(Index last) const { buffer.commit((last + 1) * page_bytes); }
  };

  // Fills logits(), or device_logits() if it returns true.
  virtual bool forward(std::span<const Row> rows) = 0;
  // Whether the position after this row's can be written without asking for any memory.
  [[nodiscard]] virtual bool has_room_after(const Row& /*row*/) const { return false; }
  // Brings every page up to date, before this one is read or written.
  virtual void expose(Index /*page*/) {}

  // Not yet committed. For a cache that is added, each step commits the pages that its rows name.
  Buffer allocate_kv(size_t size);
  // For another runner on the host, which expects it to have this size.
  [[nodiscard]] Buffer lend_kv(size_t cache, size_t size) const;
  void add_cache(Pages pages) { caches_.push_back(std::move(pages)); }
  // Refuses a row whose pages do not exist or do not hold it.
  void check_pages(const Row& row, Index page_tokens, Index max_length) const;

  [[nodiscard]] Index size_of(Pool pool) const;
  [[nodiscard]] Device& device() const { return *device_; }
  // On the host, this is the memory of logits().
  [[nodiscard]] const Buffer& device_logits() const { return device_logits_; }

 private:
  void commit_kv(std::span<const Row> rows);
  const Pages& exposed(size_t cache, Index number);
  std::vector<int32_t> step_on_gpu(std::span<const Row> rows, bool ahead);
  std::vector<Index> places_ahead(std::span<const Row> rows) const;
  void run_ahead(std::span<const Row> rows, std::span<const int32_t> tokens);
  void forget_ahead(Index page);  // which is about to change
  void download(std::span<const Row> rows, std::span<const Index> places);
  std::vector<int32_t> sample_on_host(std::span<const Row> rows);

  std::shared_ptr<Device> device_;
  std::shared_ptr<Gpu> gpu_;  // the same, if it is one
  std::unique_ptr<GpuSampler> gpu_sampler_;
  std::vector<Row> ahead_;
  std::future<void> running_;  // the latest `forward` on the GPU
  ThreadPool threads_;
  Sizes sizes_;
  Reservation logits_;
  Buffer device_logits_;
  bool on_device_ = false;
  std::vector<Pages> caches_;
  Index kv_allocations_ = 0;
  size_t kv_bytes_ = 0;
};

}  // namespace kvd
