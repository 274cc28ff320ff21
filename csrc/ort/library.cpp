#include "ort/library.h"

#include <mutex>

#include "base/platform.h"

namespace kvd::ort {
namespace {

// Never released: at exit, other threads may still be inside ORT.
struct Loaded {
  Api api;
  OrtEnv* environment;
  OrtMemoryInfo* host_memory;
  const char* version;
} loaded{};

}  // namespace

std::string load(const std::filesystem::path& library) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  if (loaded.version != nullptr) return loaded.version;

  const ApiBase* base =
      reinterpret_cast<const ApiBase* (*)()>(load_symbol(library, "OrtGetApiBase"))();
  const auto* table = static_cast<void* const*>(base->GetApi(kApiVersion));
  require(table != nullptr, Fault::device, "ONNX Runtime ", base->GetVersionString(), " at ",
          library, " is too old. Install 1.24.4 or newer.");
#define KVD_BIND(slot, result, name, parameters) \
  loaded.api.name = reinterpret_cast<decltype(Api::name)>(table[slot]);
  KVD_ORT_FUNCTIONS(KVD_BIND)
#undef KVD_BIND

  // Errors come back as statuses. Logged as well, they would reach the user twice.
  check(api().CreateEnv(kLogFatal, "kvdecode", &loaded.environment), Fault::device);
  check(api().DisableTelemetryEvents(loaded.environment), Fault::device);
  check(api().CreateCpuMemoryInfo(kDeviceAllocator, kDefaultMemory, &loaded.host_memory));
  loaded.version = base->GetVersionString();
  return loaded.version;
}

const Api& api() { return loaded.api; }

OrtEnv* environment() { return loaded.environment; }

const OrtMemoryInfo* host_memory() { return loaded.host_memory; }

void throw_status(Status status, Fault fault) {
  const Owned<OrtStatus> owned(status);
  fail(fault, api().GetErrorMessage(status));
}

}  // namespace kvd::ort
