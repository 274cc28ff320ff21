// Runs a foreign export as it is: the `shared`, `alternating`, `static` and `recompute` runners.
// It turns a step's rows into as few runs as the graph's signature allows.
#pragma once

#include "runner/dense_kv.h"
#include "runner/dense_states.h"
#include "runner/feed.h"
#include "runner/runner.h"

namespace kvd {

class DenseRunner : public Runner {
 public:
  DenseRunner(signature::Signature signature, DenseKv::Sizes sizes, Index max_results);
  ~DenseRunner() override { device().wait(); }

  // For a graph that takes hidden states: the rows that the next step's tokens index.
  void set_hidden(std::vector<float> rows) { hidden_ = std::move(rows); }

 private:
  // The type and shape of a decoding run's output.
  using Output = std::pair<ort::Type, std::vector<Index>>;

  bool forward(std::span<const Row> rows) override;
  void expose(Index page) override { banks_.expose(page); }

  void remember(const Row& row);
  const Bank* run_together(std::span<const Piece> pieces);
  void run_alone(Piece whole, const Bank* spare);
  void recompute(Piece whole);
  [[nodiscard]] const signature::Call& call_at(Index position) const;
  [[nodiscard]] Index lanes_for(Index pieces) const;
  const Bank* run(std::span<const Piece> pieces, const Bank* spare);
  void run_to_host(const Feed& feed, std::span<const HostInput> inputs, const ort::Bindings& pasts,
                   ort::Bindings outputs);
  void run_on_device(const Feed& feed, std::span<const HostInput> inputs,
                     const ort::Bindings& pasts, ort::Bindings outputs, const Output& output);

  signature::Signature signature_;
  std::shared_ptr<Device> host_ = host_device();
  History history_;  // it follows the signature's caches
  DenseKv banks_;
  DenseStates states_;
  std::vector<float> hidden_;
  std::vector<Reservation> inputs_;

  // On a GPU, what ORT made for the first decoding run of each batch size. Later ones bind it.
  std::map<Index, Output> outputs_;
  Reservation downloaded_;
  Index decoding_rows_ = 0;   // the step's rows if all of them decode, else 0
  bool kept_logits_ = false;  // the step left its logits on the device
};

}  // namespace kvd
