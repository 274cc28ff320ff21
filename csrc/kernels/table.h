// The vectorised kernels. They are compiled once per instruction set, and one set is chosen.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "kernels/adapters.h"
#include "kernels/attention.h"
#include "kernels/linear.h"
#include "kernels/mix.h"
#include "kernels/recurrent.h"

namespace kvd {

// One core reads memory faster from several places at once than from one.
inline constexpr int kStreams = 4;

// `count` tiles that lie `step` apart.
struct Tiles {
  Index first;
  Index count;
  Index step;

  [[nodiscard]] Tiles from(Index i) const { return {first + i * step, count - i, step}; }
};

// Up to so many rows the time goes into reading weights, and each worker streams its part of them.
constexpr Index few_rows(const Format& format) { return format.takes_bytes() ? 4 : 8; }

// The most rows that one call multiplies.
inline constexpr Index kBandRows = 96;

// A part is read as kStreams streams side by side, of which the last may be short.
inline Index steps_in(Range part) { return ceil_div(part.size(), kStreams); }
inline Tiles step_of(Range part, Index step) {
  const Index steps = steps_in(part);
  return {part.begin + step, step < steps ? ceil_div(part.size() - step, steps) : 0, steps};
}

struct Extremes {
  float least;
  float most;
  bool has_nan;
};

// A draw sees the vocabulary as rows of so many tokens. Seeded samples depend on it.
inline constexpr Index kColumns = 256;

// What a product multiplies.
enum class Arithmetic : uint8_t { fp32, int16, int8 };

struct Kernels {
  const char* name;
  bool has_short_sums;  // see prepared.h
  bool has_fast_words;  // it multiplies 16-bit integers faster than floats

  // Writes these rows of the input into their places in `prepared`.
  void (*prepare)(const Linear& linear, Range rows, std::byte* prepared);
  void (*multiply)(const Linear& linear, const std::byte* prepared, Range rows, Tiles tiles);
  // Writes a task's reduced tiles, and its rows into `prepared` unless that is null.
  void (*reduce)(const Linear& linear, const Reduction& task, std::byte* prepared,
                 std::byte* scratch);

  // Writes one head's key and value into a slot of a page.
  void (*remember)(HeadLayout head, const float* key, const float* value, std::byte* page,
                   Index slot);
  // For a cache of integers, replaces a query with its scale and then 16-bit integers.
  void (*round_query)(HeadLayout head, float* query);
  void (*attend)(const Segment& segment);
  // Adds the next segment's partial result to the total of those before it.
  void (*merge)(HeadLayout head, const float* partial, float* total);

  // One token, from its latest inputs in order. One that is null is zeros.
  void (*convolve)(const Convolution& convolution, const float* const* latest, float* to);
  void (*scan)(const Scan& scan, const Strip& strip);

  void (*mix)(const Mix& mix, Index row);
  // Writes the RMS norm of the values, times a weight for each. `to` may be their own place.
  void (*normalize)(std::span<const float> values, const float* weight, float epsilon, float* to);
  // Each value becomes limit x tanh(value / limit).
  void (*cap)(std::span<float> values, float limit);

  Extremes (*extremes)(std::span<const float> values);
  // The first place of the largest value, which is `most`.
  Index (*find)(std::span<const float> values, float most);
  // Returns the sum of exp((value - most) x factor), and writes the terms unless `terms` is null.
  double (*exponentiate)(std::span<const float> values, float most, float factor, float* terms);
  // Writes kColumns sums, of the values that are at least `least`.
  void (*sum_columns)(std::span<const float> values, float least, float* sums);
  // Writes the places of the values from `low` up to but not `high`, and counts them.
  size_t (*select)(std::span<const float> values, float low, float high, int32_t* places);

  // Multiplies and adds as fast as it can, to no purpose. Returns how many products it made.
  Index (*exercise)(Arithmetic kind, Index rounds);
};

const Kernels& kernels();

// The instruction sets that this CPU can run, best first. The best is in use until one is chosen.
std::vector<std::string> instruction_sets();
void choose_instruction_set(const std::string& name);

}  // namespace kvd
