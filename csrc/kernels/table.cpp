#include "kernels/table.h"

#include "base/error.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace kvd {

namespace portable {
extern const Kernels table;
}
namespace avx2 {
extern const Kernels table;
}

namespace {

std::vector<const Kernels*> runnable() {
  std::vector<const Kernels*> tables;
#ifdef __x86_64__
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  __get_cpuid(1, &eax, &ebx, &ecx, &edx);
  if (__builtin_cpu_supports("avx2") && (ecx & bit_FMA) != 0 && (ecx & bit_F16C) != 0) {
    tables.push_back(&avx2::table);
  }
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
