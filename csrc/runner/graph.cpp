#include "runner/graph.h"

#include <algorithm>
#include <bit>
#include <tuple>

namespace kvd {

Graph::Graph(ort::SessionSettings settings, Index threads, std::shared_ptr<Device> device,
             bool capture)
    : device_(std::move(device)), threads_(threads), made_to_capture_(capture), captures_(capture) {
  settings.attach = [&](OrtSessionOptions* options) {
    device_->attach(options, capture ? Purpose::captured_model : Purpose::model);
    if (!device_->is_host()) return;
    ort::check(ort::api().AddCustomOpDomain(options, domain_.emplace(threads).handle()));
  };
  device_->perform([&] { session_ = std::make_unique<ort::Session>(settings); });
}

Graph::~Graph() {
  // A session waits for its threads to end, and in a forked child they never will.
  if (process_ != process_id()) std::ignore = session_.release();
  device_->dispose(
      [session = session_.release()] { std::default_delete<ort::Session>{}(session); });
}

Index Graph::bucket(Index rows, Index most) const {
  if (!captures_) return rows;
  return std::max(rows,
                  std::min(static_cast<Index>(std::bit_ceil(static_cast<size_t>(rows))), most));
}

void Graph::forget_captures() {
  captured_.clear();
  options_.clear();
}

const OrtRunOptions* Graph::options_for(int kind) {
  if (!made_to_capture_) return nullptr;
  ort::Owned<OrtRunOptions>& options = options_[kind];
  if (options == nullptr) {
    options = ort::create<OrtRunOptions>(ort::api().CreateRunOptions);
    const std::string id = std::to_string(kind == kAnyShapes ? kind : ++graph_ids_);
    ort::check(ort::api().AddRunConfigEntry(options.get(), "gpu_graph_id", id.c_str()));
    // A captured run's outputs stay on the device, where later work waits for them by itself.
    if (kind != kAnyShapes) {
      ort::check(ort::api().AddRunConfigEntry(options.get(),
                                              "disable_synchronize_execution_providers", "1"));
    }
  }
  return options.get();
}

std::vector<ort::Value> Graph::run(int kind, std::span<const HostInput> inputs,
                                   ort::Bindings caches, const ort::Bindings& outputs) {
  if (!captures_) kind = kAnyShapes;
  const auto stays = [&](const HostInput& input) {
    return device_->is_host() || session_->wants_on_host(input.name);
  };
  std::vector<std::span<std::byte>> parts;
  for (const HostInput& input : inputs) {
    if (!stays(input)) parts.push_back(input.bytes);
  }
  std::vector<Buffer> sent;
  if (!parts.empty()) sent = device_->send(parts, buffers_[kind]);
  std::vector<ort::Value> views;
  for (size_t next = 0; const HostInput& input : inputs) {
    views.push_back(stays(input) ? ort::view(input.bytes, input.type, input.shape)
                                 : device_->view(sent[next++], input.type, input.shape));
    caches.add(input.name, views.back().get());
  }
  if (kind == kAnyShapes) return session_->run(caches, outputs, options_for(kind));

  try {
    auto made = session_->run(caches, outputs, options_for(kind));
    captured_.insert(kind);
    ++captured_runs_;
    return made;
  } catch (const Error& error) {
    if (captured_.contains(kind)) throw;
    // If capture was not the cause, this fails too.
    auto made = session_->run(caches, outputs, options_for(kAnyShapes));
    capture_fault_ = error.what();
    captures_ = false;
    return made;
  }
}

}  // namespace kvd
