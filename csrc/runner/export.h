// Runs a foreign export as it is: the `shared`, `alternating`, `static` and `recompute` runners.
// It turns a step's rows into as few runs as the graph's contract allows.
#pragma once

#include "runner/banks.h"
#include "runner/feed.h"
#include "runner/runner.h"

namespace kvd {

class ExportRunner : public Runner {
 public:
  ExportRunner(contract::Contract contract, Banks::Sizes sizes, Index max_results);

  // For a graph that takes hidden states: the rows that the next step's tokens index.
  void set_hidden(std::vector<float> rows) { hidden_ = std::move(rows); }

  // The history comes after the contract's caches.
  std::span<std::byte> page(size_t cache, Index number) override;

 private:
  void forward(std::span<const Row> rows) override;
  void remember(const Row& row);
  const Bank* run_together(std::span<const Piece> pieces);
  void run_alone(Piece whole, const Bank* spare);
  void recompute(Piece whole);
  [[nodiscard]] const contract::Call& call_at(Index position) const;
  const Bank* run(std::span<const Piece> pieces, const Bank* spare);

  contract::Contract contract_;
  Index pages_;
  History history_;
  Banks banks_;
  std::vector<float> hidden_;
  std::vector<Reservation> inputs_;
};

}  // namespace kvd
