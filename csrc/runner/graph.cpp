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

const OrtRunOptions* Graph::options_for(int kind) {
  if (!made_to_capture_) return nullptr;
  ort::Owned<OrtRunOptions>& options = options_[kind];
  if (options == nullptr) {
    options = ort::create<OrtRunOptions>(ort::api().CreateRunOptions);
    ort::check(
        ort::api().AddRunConfigEntry(options.get(), "gpu_graph_id", std::to_string(kind).c_str()));
  }
  return options.get();
}

std::vector<ort::Value> Graph::run(int kind, std::span<const HostInput> inputs,
                                   ort::Bindings caches, const ort::Bindings& outputs) {
  if (!captures_) kind = kAnyShapes;
  std::vector<ort::Value> views;
  std::vector<Transfer> uploads;
  for (const HostInput& input : inputs) {
    if (device_->is_host() || session_->wants_on_host(input.name)) {
      views.push_back(ort::view(input.bytes, input.type, input.shape));
    } else {
      Buffer& buffer = buffers_[kind][input.name];
      if (buffer.bytes.size() <= input.bytes.size())
        buffer = device_->allocate(2 * input.bytes.size());
      uploads.push_back({&buffer, input.bytes});
      views.push_back(device_->view(buffer, input.type, input.shape));
    }
    caches.add(input.name, views.back().get());
  }
  device_->upload(uploads);

  if (kind != kAnyShapes) {
    try {
      auto made = session_->run(caches, outputs, options_for(kind));
      ++captured_runs_;
      return made;
    } catch (const Error&) {
      captures_ = false;  // If capture was not the cause, the run below fails too.
    }
  }
  return session_->run(caches, outputs, options_for(kAnyShapes));
}

}  // namespace kvd
