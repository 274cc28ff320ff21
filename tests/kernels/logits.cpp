// The passes over a row of logits, with each kind of special value in every lane.
#include <algorithm>

#include "checks.h"

namespace kvd::test {
namespace {

constexpr float kLogitsTolerance = 1e-6F;

void check_row(const Kernels& tested, const Values& row) {
  const std::string name = "logits: " + std::to_string(row.size()) + " values";
  const Extremes actual = tested.extremes(row);
  const Extremes expected = reference().extremes(row);
  expect_same(std::array{actual.least, actual.most}, std::array{expected.least, expected.most},
              name + ", extremes");
  expect(actual.has_nan == std::ranges::any_of(row, [](float x) { return std::isnan(x); }),
         name + ": a NaN was lost or made");
  if (!actual.has_nan) {
    expect(tested.find(row, actual.most) == std::ranges::max_element(row) - row.begin(),
           name + ": not the first largest");

    Values sums(kColumns + 1), expected_sums(sums);
    std::vector<int32_t> places(row.size()), expected_places;
    const float low = std::min(row.back(), 15.0F), high = 21;
    for (int32_t i = 0; i < std::ssize(row); ++i) {
      if (row[i] >= low) expected_sums[i % kColumns] += row[i];
      if (row[i] >= low && row[i] < high) expected_places.push_back(i);
    }
    tested.sum_columns(row, low, sums.data());
    expect_same(sums, expected_sums, name + ", columns");
    places.resize(tested.select(row, low, high, places.data()));
    expect(places == expected_places, name + ": other values were selected");
  }

  // The widest factor reaches where the exponential is cut to zero.
  for (const float factor : {0.3F, 4.0F}) {
    Values terms(row.size() + 1), expected_terms(terms);
    const double sum = tested.exponentiate(row, actual.most, factor, terms.data());
    const double expected_sum =
        reference().exponentiate(row, actual.most, factor, expected_terms.data());
    expect_close(std::array{float(sum)}, std::array{float(expected_sum)}, kLogitsTolerance,
                 name + ", sum");
    expect_same(std::array{float(tested.exponentiate(row, actual.most, factor, nullptr))},
                std::array{float(sum)}, name + ", sum without terms");
    // Scaled to about 1, so that a tiny term is held to the same relative error.
    for (size_t i = 0; i < terms.size(); ++i) {
      const float unit = expected_terms[i] > 0 ? expected_terms[i] : 1e-38F;
      terms[i] /= unit;
      expected_terms[i] /= unit;
    }
    expect_close(terms, expected_terms, kLogitsTolerance, name + ", terms");
  }
}

}  // namespace

void check_logits(const Kernels& tested) {
  Random random;
  for (const Index size : {1, 15, 16, 17, 35, 512, 1031}) {
    const Values row = random.reals(size, 20);
    check_row(tested, row);
    for (Index at = std::max<Index>(0, size - 35); at < size; ++at) {
      for (const float special : {NAN, INFINITY, -INFINITY, 21.0F, -21.0F, std::ranges::max(row)}) {
        Values changed = row;
        changed[at] = special;
        if (size < 512 || at == size - 1) check_row(tested, changed);
      }
    }
  }
}

}  // namespace kvd::test
