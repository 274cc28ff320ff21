// Prints the sets that kernels/table.cpp would offer on this CPU. Their tables hold only names.
#include <cstdio>

#include "kernels/table.h"

#define KVD_NAME(isa)               \
  namespace kvd::isa {              \
  extern const Kernels table = [] { \
    Kernels named{};                \
    named.name = #isa;              \
    return named;                   \
  }();                              \
  }
KVD_NAME(portable)
KVD_NAME(avx2)
KVD_NAME(avx_vnni)
KVD_NAME(avx512_vnni)
KVD_NAME(neon_dot)

int main() {
  std::string line;
  for (const std::string& name : kvd::instruction_sets()) line += (line.empty() ? "" : " ") + name;
  std::puts(line.c_str());
}
