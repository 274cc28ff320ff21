// A loaded graph, and the values bound to it for a run.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <set>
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
  std::function<void(OrtSessionOptions*)> attach;  // adds a provider or custom ops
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
  explicit Session(const SessionSettings& settings);

  // An output is written into the memory that is bound to it. ORT makes those that are bound to
  // null, on the host, and they are returned in order.
  std::vector<Owned<OrtValue>> run(const Bindings& inputs, const Bindings& outputs,
                                   const OrtRunOptions* options = nullptr);

  // Whether the nodes that read this input want it in host memory.
  [[nodiscard]] bool wants_on_host(const std::string& input) const {
    return !device_inputs_.contains(input);
  }
  // Each node's operator and provider, if session.record_ep_graph_assignment_info is set.
  [[nodiscard]] std::vector<std::pair<std::string, std::string>> placements() const;
  [[nodiscard]] const OrtSession* handle() const { return session_.get(); }

 private:
  void find_device_inputs();

  Owned<OrtSession> session_;
  std::set<std::string> device_inputs_;
};

}  // namespace kvd::ort
