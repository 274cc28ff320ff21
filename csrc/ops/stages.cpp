#include "ops/stages.h"

#include <map>

namespace kvd::ops {
namespace {

std::unique_ptr<Stage> make_stage(Attributes& given) {
  constexpr std::array makers{embed_stage,  project_stage, pick_stage,     rotary_stage,
                              attend_stage, mix_stage,     convolve_stage, scan_stage,
                              route_stage,  experts_stage, join_stage};
  const auto kind =
      given.choice<size_t>("kind", {"embed", "project", "pick", "rotary", "attend", "mix",
                                    "convolve", "scan", "route", "experts", "join"});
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
  threads_.lend([&](const Workers& workers) {
    for (size_t index = 0; index < stages_.size(); ++index) {
      const Step step(context, std::span(results_).first(index + 1), workers, scratch_);
      in_stage(index, [&] { stages_[index]->run(step); });
    }
  });
}

}  // namespace kvd::ops
