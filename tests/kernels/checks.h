// What the comparisons share. Each one holds a set of kernels against the portable set.
#pragma once

#include <random>
#include <span>
#include <string>
#include <vector>

#include "kernels/table.h"

namespace kvd::test {

using Values = std::vector<float>;

struct Mismatch {
  std::string message;
};

// Each throws the first Mismatch that it finds.
void check_linear(const Kernels& tested);
void check_attention(const Kernels& tested);
void check_recurrent(const Kernels& tested);
void check_logits(const Kernels& tested);

const Kernels& reference();
// Makes kernels() return this set.
void use(const Kernels& set);
// Workers on threads of their own.
Workers threads(Index count);

// Values may differ by tolerance x (1 + their size), and a NaN or an infinity must be in both.
void expect_close(std::span<const float> actual, std::span<const float> expected, float tolerance,
                  const std::string& what);
// The same bits, except that any NaN equals any other.
void expect_same(std::span<const float> actual, std::span<const float> expected,
                 const std::string& what);
void expect(bool condition, const std::string& what);

class Random {
 public:
  Index below(Index limit) { return static_cast<Index>(engine_() % limit); }
  // Between -reach and reach.
  float real(float reach) { return reach * (static_cast<float>(engine_()) * 0x1p-30F - 1); }
  Values reals(Index count, float reach) {
    Values values(count);
    for (float& value : values) value = real(reach);
    return values;
  }

 private:
  std::minstd_rand engine_;
};

}  // namespace kvd::test
