// A loaded graph, and the values bound to it for a run.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <variant>
#include <vector>

#include "ort/library.h"

namespace kvd::ort {

struct SessionSettings {
  std::variant<std::filesystem::path, std::string> graph;  // a file, or its bytes
  int threads = 1;
  Optimization optimization = Optimization::none;
  std::map<std::string, std::string> config;
};

// Names and values, in step. Both are borrowed.
struct Bindings {
  std::vector<const char*> names;
  std::vector<OrtValue*> values;

  void add(const char* name, OrtValue* value) {
    names.push_back(name);
    values.push_back(value);
  }
};

class Session {
 public:
  // `custom_ops` may be null, and must outlive the session.
  Session(const SessionSettings& settings, OrtCustomOpDomain* custom_ops);

  // An output is written into the memory that is bound to it. ORT makes those that are bound to
  // null, and they are returned in order.
  std::vector<Owned<OrtValue>> run(const Bindings& inputs, const Bindings& outputs);

 private:
  Owned<OrtSession> session_;
};

}  // namespace kvd::ort
