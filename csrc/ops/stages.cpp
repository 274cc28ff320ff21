#include "ops/stages.h"

#include <map>

#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#endif

namespace kvd::ops {
namespace {

void on_ort_threads(void* context, Index count, Workers::Body body, void* state) {
  ort::check(ort::api().KernelContext_ParallelFor(static_cast<const OrtKernelContext*>(context),
                                                  body, count, 0, state));
}

#ifdef __SANITIZE_THREAD__
// ORT is not instrumented, so the sanitizer has to be told that its pool forks and joins.
void parallel_for(void* context, Index count, Workers::Body body, void* state) {
  using Job = std::pair<Workers::Body, void*>;
  Job job{body, state};
  __tsan_release(&job.first);
  const Workers::Body watched = [](void* address, size_t worker) {
    Job& job = *static_cast<Job*>(address);
    __tsan_acquire(&job.first);
    job.first(job.second, worker);
    __tsan_release(&job.second);
  };
  on_ort_threads(context, count, watched, &job);
  __tsan_acquire(&job.second);
}
#else
constexpr Workers::Launch parallel_for = on_ort_threads;
#endif

std::unique_ptr<Stage> make_stage(Attributes& given) {
  constexpr std::array makers{embed_stage, project_stage,  pick_stage, rotary_stage, attend_stage,
                              mix_stage,   convolve_stage, scan_stage, route_stage,  experts_stage};
  const auto kind = given.choice<size_t>("kind", {"embed", "project", "pick", "rotary", "attend",
                                                  "mix", "convolve", "scan", "route", "experts"});
  return makers.at(kind)(given);
}

template <class Body>
void in_stage(size_t index, Body body) {
  try {
    body();
  } catch (const Error& error) {
    fail(error.fault(), "stage ", index, ": ", error.what());
  }
}

}  // namespace

Stages::Stages(const OrtKernelInfo* info, Index threads) : threads_(threads) {
  Index count = 0;
  ort::check(ort::api().KernelInfoGetAttribute_int64(info, "count", &count));
  require(count > 0, Fault::model, "there are no stages");
  std::vector<Index> last_readers;
  for (Index index = 0; index < count; ++index) {
    Attributes given(info, index);
    in_stage(index, [&] { stages_.push_back(make_stage(given)); });
    last_readers.push_back(index);
    for (const Index read : given.reads()) last_readers[read] = index;
  }
  share_memory(last_readers);
}

void Stages::share_memory(const std::vector<Index>& last_readers) {
  std::multimap<Index, Reservation*> by_last_reader;
  results_.resize(stages_.size());
  for (Index index = 0; index + 1 < std::ssize(results_); ++index) {
    const bool is_free = !by_last_reader.empty() && by_last_reader.begin()->first < index;
    Reservation* memory =
        is_free ? by_last_reader.extract(by_last_reader.begin()).mapped() : &memory_.emplace_back();
    results_[index].memory = memory;
    by_last_reader.emplace(last_readers[index], memory);
  }
}

void Stages::run(OrtKernelContext* context) {
  Workers(threads_, context, parallel_for).keep_ready([&](const Workers& workers) {
    for (size_t index = 0; index < stages_.size(); ++index) {
      const Step step(context, std::span(results_).first(index + 1), workers, scratch_);
      in_stage(index, [&] { stages_[index]->run(step); });
    }
  });
}

}  // namespace kvd::ops
