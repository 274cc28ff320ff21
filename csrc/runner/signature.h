// How to call a graph. kvdecode/graphs/signature.py says what each field means.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/numbers.h"
#include "runner/graph.h"

namespace kvd::signature {

// An axis is a size, or one of these.
inline constexpr Index kBatch = -1;
inline constexpr Index kNew = -2;
inline constexpr Index kTotal = -3;

enum class Role : uint8_t {
  ids,
  hidden,
  positions,
  mask,
  new_mask,
  has_past,
  past_length,
  new_length,
  total_length,
  first_result,
  capacity,
  zeros,
  row_starts,
  page_table,
  window_table,
  slot_reads,
  slot_writes,
  result_rows,
  bounds,
  adapters,
  result_adapters,
};

enum class Layout : uint8_t { paged, shared, growing, rolling, scattered, none };

struct Input {
  std::string name;
  Role role;
  ort::Type type;
  std::vector<Index> axes;
  Index offset;
  double visible;
  double blocked;
  Index sliding_window;
};

struct Cache {
  std::string past;
  std::string present;
  ort::Type type;
  std::vector<Index> shape;
  std::optional<size_t> batch_axis;
  size_t time_axis;
  bool has_window;
};

struct FixedState {
  std::string past;
  std::string present;
  ort::Type type;
  std::vector<Index> shape;
  std::optional<size_t> batch_axis;
};

struct Call {
  std::shared_ptr<Graph> graph;
  std::vector<Input> inputs;
  std::string output;
  bool time_first;
  bool last_only;
  Index fixed_tokens;
};

struct Signature {
  Layout layout;
  std::vector<Cache> caches;
  std::vector<FixedState> states;
  Call call;
  std::optional<Call> start;
  Index width;
  Index hidden_size;  // 0 if the graph takes ids
  Index max_length;
  Index window;
  Index least_past;
  bool starts_with_many;
  bool continues_with_many;
  bool batches;
  Index adapters;
};

}  // namespace kvd::signature
