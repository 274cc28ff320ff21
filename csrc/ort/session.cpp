#include "ort/session.h"

#include <span>

namespace kvd::ort {

Session::Session(const SessionSettings& settings) {
  const auto options = create<OrtSessionOptions>(api().CreateSessionOptions);
  check(api().SetIntraOpNumThreads(options.get(), settings.threads));
  check(api().SetSessionGraphOptimizationLevel(options.get(), settings.optimization));
  // ORT keeps a pattern for every set of shapes that it sees, and ours change at each step.
  check(api().DisableMemPattern(options.get()));
  for (const auto& [key, value] : settings.config) {
    check(api().AddSessionConfigEntry(options.get(), key.c_str(), value.c_str()));
  }
  settings.attach(options.get());
  if (const auto* bytes = std::get_if<std::string>(&settings.graph)) {
    session_ = create<OrtSession>(api().CreateSessionFromArray, environment(), bytes->data(),
                                  bytes->size(), options.get());
  } else {
    const auto& path = std::get<std::filesystem::path>(settings.graph);
    session_ = create<OrtSession>(api().CreateSession, environment(), path.c_str(), options.get());
  }
  find_device_inputs();
}

void Session::find_device_inputs() {
  size_t count = 0;
  check(api().SessionGetInputCount(handle(), &count));
  if (count == 0) return;
  std::vector<const OrtMemoryInfo*> places(count);
  check(api().SessionGetMemoryInfoForInputs(handle(), places.data(), count));
  OrtAllocator* allocator = nullptr;
  check(api().GetAllocatorWithDefaultOptions(&allocator));
  for (size_t i = 0; i < count; ++i) {
    int device = kHostDevice;
    if (places[i] != nullptr) api().MemoryInfoGetDeviceType(places[i], &device);
    if (device == kHostDevice) continue;
    char* name = nullptr;
    check(api().SessionGetInputName(handle(), i, allocator, &name));
    device_inputs_.emplace(name);
    check(api().AllocatorFree(allocator, name));
  }
}

std::vector<std::pair<std::string, std::string>> Session::placements() const {
  const OrtEpAssignedSubgraph* const* parts = nullptr;
  size_t count = 0;
  check(api().Session_GetEpGraphAssignmentInfo(handle(), &parts, &count));
  std::vector<std::pair<std::string, std::string>> found;
  for (const OrtEpAssignedSubgraph* part : std::span(parts, count)) {
    const char* provider = nullptr;
    check(api().EpAssignedSubgraph_GetEpName(part, &provider));
    const OrtEpAssignedNode* const* nodes = nullptr;
    size_t size = 0;
    check(api().EpAssignedSubgraph_GetNodes(part, &nodes, &size));
    for (const OrtEpAssignedNode* node : std::span(nodes, size)) {
      const char* type = nullptr;
      check(api().EpAssignedNode_GetOperatorType(node, &type));
      found.emplace_back(type, provider);
    }
  }
  return found;
}

std::vector<Owned<OrtValue>> Session::run(const Bindings& inputs, const Bindings& outputs,
                                          const OrtRunOptions* options) {
  std::vector<OrtValue*> values = outputs.values;
  check(api().Run(session_.get(), options, inputs.names.data(), inputs.values.data(),
                  inputs.names.size(), outputs.names.data(), outputs.names.size(), values.data()));
  std::vector<Owned<OrtValue>> made;
  for (size_t i = 0; i < values.size(); ++i) {
    if (outputs.values[i] == nullptr) made.emplace_back(values[i]);
  }
  return made;
}

}  // namespace kvd::ort
