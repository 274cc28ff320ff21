// ONNX Runtime's shared library, loaded once for the life of the process.
#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "base/error.h"
#include "ort/abi.h"

namespace kvd::ort {

// Returns the library's version. Later calls keep the first library.
std::string load(const std::filesystem::path& library);

const Api& api();
OrtEnv* environment();
const OrtMemoryInfo* host_memory();

[[noreturn]] void throw_status(Status status, Fault fault);

inline void check(Status status, Fault fault = Fault::model) {
  if (status != nullptr) throw_status(status, fault);
}

struct Release {
  void operator()(OrtAllocator* handle) const { api().ReleaseAllocator(handle); }
  void operator()(OrtCUDAProviderOptionsV2* handle) const {
    api().ReleaseCUDAProviderOptions(handle);
  }
  void operator()(OrtMemoryInfo* handle) const { api().ReleaseMemoryInfo(handle); }
  void operator()(OrtRunOptions* handle) const { api().ReleaseRunOptions(handle); }
  void operator()(OrtCustomOpDomain* handle) const { api().ReleaseCustomOpDomain(handle); }
  void operator()(OrtSession* handle) const { api().ReleaseSession(handle); }
  void operator()(OrtSessionOptions* handle) const { api().ReleaseSessionOptions(handle); }
  void operator()(OrtStatus* handle) const { api().ReleaseStatus(handle); }
  void operator()(OrtValue* handle) const { api().ReleaseValue(handle); }
};

template <class T>
using Owned = std::unique_ptr<T, Release>;

// Calls a function that hands back a new T through its last parameter.
template <class T, class Function, class... Arguments>
Owned<T> create(Function function, Arguments... arguments) {
  T* handle = nullptr;
  check(function(arguments..., &handle));
  return Owned<T>(handle);
}

}  // namespace kvd::ort
