#include "kernels/table.h"

#include "base/error.h"
#include "base/platform.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace kvd {

// The build defines KVD_HAS_<set> for each set but the portable one that it could compile.
namespace portable {
extern const Kernels table;
}
namespace avx2 {
extern const Kernels table;
}
namespace avx_vnni {
extern const Kernels table;
}
namespace avx512_vnni {
extern const Kernels table;
}
namespace neon_dot {
extern const Kernels table;
}

namespace {

// What both the CPU and the operating system support.
struct Support {
  bool avx2 = false;
  bool avx_vnni = false;
  bool avx512_vnni = false;
  bool neon_dot = false;
};

#if defined(__x86_64__)

struct Leaf {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  Leaf(unsigned leaf, unsigned subleaf) {
    __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx);
  }
};

bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

Support support() {
  if (!has_all(Leaf(1, 0).ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return {};
  unsigned saved = 0;  // the registers that the system keeps when it switches threads
  asm volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
  constexpr unsigned ymm_state = 0x06;
  constexpr unsigned zmm_state = 0xe0;
  const Leaf features(7, 0);
  if (!has_all(saved, ymm_state) || !has_all(features.ebx, bit_AVX2)) return {};

  // Older compilers have no names for these.
  constexpr unsigned avx_vnni = 1U << 4;
  constexpr unsigned avx512_vnni = 1U << 11;
  constexpr unsigned avx512 = bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL;
  return {
      .avx2 = true,
      .avx_vnni = features.eax >= 1 && has_all(Leaf(7, 1).eax, avx_vnni),
      .avx512_vnni = has_all(saved, zmm_state) && has_all(features.ebx, avx512) &&
                     has_all(features.ecx, avx512_vnni),
  };
}

#else

Support support() { return {.neon_dot = has_arm_dot_product()}; }

#endif

std::vector<const Kernels*> runnable() {
  [[maybe_unused]] const Support has = support();
  std::vector<const Kernels*> tables;
#ifdef KVD_HAS_avx512_vnni
  if (has.avx512_vnni) tables.push_back(&avx512_vnni::table);
#endif
#ifdef KVD_HAS_avx_vnni
  if (has.avx_vnni) tables.push_back(&avx_vnni::table);
#endif
#ifdef KVD_HAS_avx2
  if (has.avx2) tables.push_back(&avx2::table);
#endif
#ifdef KVD_HAS_neon_dot
  if (has.neon_dot) tables.push_back(&neon_dot::table);
#endif
  tables.push_back(&portable::table);
  return tables;
}

const Kernels*& chosen() {
  static const Kernels* table = runnable().front();
  return table;
}

}  // namespace

const Kernels& kernels() { return *chosen(); }

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Kernels* table : runnable()) names.emplace_back(table->name);
  return names;
}

void choose_instruction_set(const std::string& name) {
  std::string choices;
  for (const Kernels* table : runnable()) {
    if (name == table->name) {
      chosen() = table;
      return;
    }
    choices += std::string(choices.empty() ? "" : ", ") + table->name;
  }
  fail(Fault::device, "KVDECODE_ISA is '", name, "', but this CPU runs only: ", choices, ".");
}

}  // namespace kvd
