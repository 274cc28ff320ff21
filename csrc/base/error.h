// The one exception type of the core. The bindings turn each fault into its Python class.
#pragma once

#include <cstdint>
#include <filesystem>
#include <sstream>
#include <stdexcept>
#include <string>

namespace kvd {

enum class Fault : uint8_t { model, request, device };

class Error : public std::runtime_error {
 public:
  Error(Fault fault, const std::string& message) : std::runtime_error(message), fault_(fault) {}
  [[nodiscard]] Fault fault() const { return fault_; }

 private:
  Fault fault_;
};

template <class Part>
void write_part(std::ostream& message, const Part& part) {
  message << part;
}

// As UTF-8. A stream would use Windows' code page, and double each backslash.
inline void write_part(std::ostream& message, const std::filesystem::path& path) {
  const std::u8string text = path.u8string();
  message << '"' << std::string(text.begin(), text.end()) << '"';
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(Fault fault, const Parts&... parts) {
  std::ostringstream message;
  (write_part(message, parts), ...);
  throw Error(fault, message.str());
}

template <class... Parts>
void require(bool condition, Fault fault, const Parts&... parts) {
  if (!condition) fail(fault, parts...);
}

}  // namespace kvd
