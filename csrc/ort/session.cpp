#include "ort/session.h"

namespace kvd::ort {

Session::Session(const SessionSettings& settings, OrtCustomOpDomain* custom_ops) {
  const auto options = create<OrtSessionOptions>(api().CreateSessionOptions);
  check(api().SetIntraOpNumThreads(options.get(), settings.threads));
  check(api().SetSessionGraphOptimizationLevel(options.get(), settings.optimization));
  // ORT keeps a pattern for every set of shapes that it sees, and ours change at each step.
  check(api().DisableMemPattern(options.get()));
  for (const auto& [key, value] : settings.config) {
    check(api().AddSessionConfigEntry(options.get(), key.c_str(), value.c_str()));
  }
  if (custom_ops != nullptr) check(api().AddCustomOpDomain(options.get(), custom_ops));
  if (const auto* bytes = std::get_if<std::string>(&settings.graph)) {
    session_ = create<OrtSession>(api().CreateSessionFromArray, environment(), bytes->data(),
                                  bytes->size(), options.get());
  } else {
    const auto& path = std::get<std::filesystem::path>(settings.graph);
    session_ = create<OrtSession>(api().CreateSession, environment(), path.c_str(), options.get());
  }
}

std::vector<Owned<OrtValue>> Session::run(const Bindings& inputs, const Bindings& outputs) {
  std::vector<OrtValue*> values = outputs.values;
  check(api().Run(session_.get(), nullptr, inputs.names.data(), inputs.values.data(),
                  inputs.names.size(), outputs.names.data(), outputs.names.size(), values.data()));
  std::vector<Owned<OrtValue>> made;
  for (size_t i = 0; i < values.size(); ++i) {
    if (outputs.values[i] == nullptr) made.emplace_back(values[i]);
  }
  return made;
}

}  // namespace kvd::ort
