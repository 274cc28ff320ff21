// A session on its device, with the inputs of each kind of run at fixed addresses there.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <set>

#include "base/platform.h"
#include "device/device.h"
#include "ops/domain.h"

namespace kvd {

// An input other than a cache, in host memory.
struct HostInput {
  const char* name;
  ort::Type type;
  std::vector<Index> shape;
  std::span<std::byte> bytes;
};

class Graph {
 public:
  // A run whose shapes may be any.
  static constexpr int kAnyShapes = -1;

  // `threads` are kvdecode's own, for stages and sampling. The settings have ORT's.
  Graph(ort::SessionSettings settings, Index threads, std::shared_ptr<Device> device, bool capture);
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  ~Graph();

  // `kind` is kAnyShapes, or a positive number for runs that always have the same shapes and
  // buffers. Those are captured once and then replayed, where that is on. A replay does not see
  // changes to the inputs that a node reads on the host.
  std::vector<ort::Value> run(int kind, std::span<const HostInput> inputs, ort::Bindings caches,
                              const ort::Bindings& outputs);

  // A capture holds the addresses of its buffers. After this, each kind is captured anew.
  void forget_captures();

  [[nodiscard]] const std::shared_ptr<Device>& device() const { return device_; }
  [[nodiscard]] const ort::Session& session() const { return *session_; }
  [[nodiscard]] Index threads() const { return threads_; }
  [[nodiscard]] bool captures() const { return captures_; }
  // Why it stopped capturing, if it did.
  [[nodiscard]] std::string capture_fault() const { return captures_ ? "" : capture_fault_; }
  // How many runs went through a captured graph.
  [[nodiscard]] Index captured_runs() const { return captured_runs_; }

  // The batch size that a captured run of `rows` is padded to.
  [[nodiscard]] Index bucket(Index rows, Index most) const;

 private:
  const OrtRunOptions* options_for(int kind);

  std::shared_ptr<Device> device_;
  Index threads_;
  std::optional<ops::Domain> domain_;
  std::unique_ptr<ort::Session> session_;
  int process_ = process_id();
  bool made_to_capture_;
  std::atomic<bool> captures_;
  std::string capture_fault_;
  std::atomic<Index> captured_runs_ = 0;
  int graph_ids_ = 0;  // ORT cannot drop a capture, so none is used twice
  std::set<int> captured_;
  std::map<int, std::vector<Buffer>> buffers_;
  std::map<int, ort::Owned<OrtRunOptions>> options_;
};

}  // namespace kvd
