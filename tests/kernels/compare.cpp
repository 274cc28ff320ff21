// Compares the instruction sets named on the command line with the portable one.
//
// It stands in for kernels/table.cpp, since an emulated set must run where the CPU lacks it.
#include <cstdio>
#include <map>

#include "checks.h"

#define KVD_DECLARE(isa)      \
  namespace kvd::isa {        \
  extern const Kernels table; \
  }
KVD_DECLARE(portable)
KVD_DECLARE(avx2)
KVD_DECLARE(avx_vnni)
KVD_DECLARE(avx512_vnni)
KVD_DECLARE(neon_dot)

namespace {
const std::array linked{
    &kvd::portable::table,
#ifdef KVD_HAS_avx2
    &kvd::avx2::table,
#endif
#ifdef KVD_HAS_avx_vnni
    &kvd::avx_vnni::table,
#endif
#ifdef KVD_HAS_avx512_vnni
    &kvd::avx512_vnni::table,
#endif
#ifdef KVD_HAS_neon_dot
    &kvd::neon_dot::table,
#endif
};
const kvd::Kernels* in_use = nullptr;
kvd::Kernels model = kvd::portable::table;  // it rounds inputs as the set under test does
}  // namespace

const kvd::Kernels& kvd::kernels() { return *in_use; }

namespace kvd::test {

const Kernels& reference() { return model; }
void use(const Kernels& set) { in_use = &set; }

Workers threads(Index count) {
  static std::map<Index, Team> teams;
  return Workers(teams.try_emplace(count, count).first->second);
}

void expect(bool condition, const std::string& what) {
  if (!condition) throw Mismatch{what};
}

namespace {

template <class Agree>
void expect_each(std::span<const float> actual, std::span<const float> expected,
                 const std::string& what, Agree agree) {
  expect(actual.size() == expected.size(), what + ": the sizes differ");
  for (size_t i = 0; i < actual.size(); ++i) {
    if (agree(actual[i], expected[i]) || (std::isnan(actual[i]) && std::isnan(expected[i]))) {
      continue;
    }
    std::array<char, 100> detail;
    std::snprintf(detail.data(), detail.size(), ": value %zu is %.9g, not %.9g", i, actual[i],
                  expected[i]);
    throw Mismatch{what + detail.data()};
  }
}

// The first mismatch, or nothing.
std::string verdict(const Kernels& tested) {
  model.has_short_sums = tested.has_short_sums;
  try {
    check_logits(tested);
    check_linear(tested);
    check_attention(tested);
    check_recurrent(tested);
  } catch (const Mismatch& mismatch) {
    return mismatch.message;
  }
  return "";
}

// The portable kernels, each with one small fault that the checks must notice.
std::vector<Kernels> faulty_sets() {
  std::vector<Kernels> sets(4, reference());
  sets[0].name = "a NaN goes unseen";
  sets[0].extremes = [](std::span<const float> values) {
    Extremes extremes = reference().extremes(values);
    extremes.has_nan = false;
    return extremes;
  };
  sets[1].name = "a batch changes a last bit";
  sets[1].multiply = [](const Linear& linear, const std::byte* prepared, Range rows, Tiles tiles) {
    reference().multiply(linear, prepared, rows, tiles);
    if (rows.end - rows.begin != 7 || tiles.first > 0 || tiles.count == 0) return;
    float& first = linear.output[rows.begin * linear.outputs];
    first = std::nextafter(first, 0.0F);
  };
  sets[2].name = "a correction is off by one";
  sets[2].prepare = [](const Linear& linear, Range rows, std::byte* prepared) {
    reference().prepare(linear, rows, prepared);
    if (*linear.weights.format != Format{Grid::integer, 4, kBlock, 16}) return;
    for (Index row = rows.begin; row < rows.end; ++row) {
      ++reinterpret_cast<QuantizedBlock*>(prepared + row * linear.prepared_bytes())->correction;
    }
  };
  sets[3].name = "a merge is off by 0.01%";
  sets[3].merge = [](HeadLayout head, const float* partial, float* total) {
    reference().merge(head, partial, total);
    total[head.padded() + 1] *= 1.0001F;
  };
  return sets;
}

}  // namespace

void expect_close(std::span<const float> actual, std::span<const float> expected, float tolerance,
                  const std::string& what) {
  expect_each(actual, expected, what, [&](float a, float b) {
    return std::isfinite(b) ? std::abs(a - b) <= tolerance * (1 + std::abs(b)) : a == b;
  });
}

void expect_same(std::span<const float> actual, std::span<const float> expected,
                 const std::string& what) {
  expect_each(actual, expected, what, [](float a, float b) {
    return std::bit_cast<uint32_t>(a) == std::bit_cast<uint32_t>(b);
  });
}

}  // namespace kvd::test

int main(int count, char** arguments) {
  using namespace kvd;
  int failures = 0;
  for (const std::string name : std::span(arguments + 1, count - 1)) {
    if (name == "--planted-faults") {
      for (const Kernels& set : test::faulty_sets()) {
        const std::string found = test::verdict(set);
        std::printf("planted, %s: %s\n", set.name, found.empty() ? "NOT NOTICED" : found.c_str());
        failures += found.empty();
      }
      continue;
    }
    std::string found = "no such set was linked";
    for (const Kernels* set : linked) {
      if (name == set->name) found = test::verdict(*set);
    }
    std::printf("%s: %s%s\n", name.c_str(), found.empty() ? "ok" : "FAILED, ", found.c_str());
    failures += !found.empty();
  }
  return failures;
}
