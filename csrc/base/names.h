// Enumerations that arrive as text.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <string_view>

#include "base/error.h"
#include "base/numbers.h"

namespace kvd {

inline Index place_of(const char* what, std::string_view name,
                      std::initializer_list<std::string_view> names) {
  const auto* found = std::ranges::find(names, name);
  require(found != names.end(), Fault::model, "unknown ", what, " '", name, "'");
  return found - names.begin();
}

}  // namespace kvd
