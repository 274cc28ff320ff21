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
  session_ =
      create<OrtSession>(api().CreateSession, environment(), settings.graph.c_str(), options.get());
}

void Session::run(const Bindings& inputs, Bindings& outputs) {
  check(api().Run(session_.get(), nullptr, inputs.names.data(), inputs.values.data(),
                  inputs.names.size(), outputs.names.data(), outputs.names.size(),
                  outputs.values.data()));
}

}  // namespace kvd::ort
