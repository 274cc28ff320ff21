// The adapters of a stage. kvdecode/graphs/cpu_adapters.py gives their layout.
#pragma once

#include <map>
#include <optional>

#include "kernels/adapters.h"
#include "ops/stage.h"

namespace kvd::ops {

// What an adapter does to a lookup: row = gains x row + the sum of down[id][i] x up[i].
struct LookupAdapter {
  Index rank = 0;
  const float* down = nullptr;
  const float* up = nullptr;
  const float* gains = nullptr;  // or null

  void apply(Index id, std::span<float> row) const;
};

struct ProductAdapters {
  std::map<Index, Adapter> used;
  std::vector<const Adapter*> of_rows;
  std::optional<AdaptedRows> rows;
};

class AdapterTable {
 public:
  explicit AdapterTable(Attributes& given);

  // Fills `found`, if some row has an adapter that changes this product.
  void for_product(const Step& step, const Linear& linear, ProductAdapters& found) const;
  // One for each of so many rows, or nothing if the stage has no adapters.
  [[nodiscard]] std::vector<LookupAdapter> for_lookup(const Step& step, Index rows, Index ids,
                                                      Index width) const;

 private:
  Operand numbers_, table_{}, ends_{}, data_{};
};

}  // namespace kvd::ops
