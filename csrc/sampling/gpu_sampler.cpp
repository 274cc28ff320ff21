#include "sampling/gpu_sampler.h"

#include <algorithm>
#include <array>

#include "kernels/table.h"

namespace kvd {
namespace {

static_assert(cuda::kColumns == kColumns);
constexpr size_t kUsualBytes = 8 << 20;  // of edits and masks; to grow would wait for the GPU

template <class T, class Values>
cuda::Span append(std::vector<T>& to, const Values& values) {
  const cuda::Span span{static_cast<int>(to.size()), static_cast<int>(values.size())};
  to.insert(to.end(), values.begin(), values.end());
  return span;
}

template <class T>
std::span<std::byte> bytes_of(std::vector<T>& values) {
  return std::as_writable_bytes(std::span(values));
}

}  // namespace

void GpuSampler::clear() {
  samplers_.clear();
  draws_.clear();
  edits_.clear();
  masks_.clear();
  results_.clear();
}

void GpuSampler::add(Sampler& sampler, Index row) {
  const SamplerSettings& settings = sampler.settings();
  const Index best = std::clamp<Index>(settings.logprobs.value_or(0), 0, vocab_);
  draws_.push_back({
      .key = sampler.key(),
      .top_p = settings.top_p,
      .min_p = static_cast<float>(settings.min_p),
      .factor = settings.temperature == 0 ? 0 : sampler.factor(),
      .top_k = settings.top_k < vocab_ ? static_cast<int>(settings.top_k) : 0,
      .row = static_cast<int>(row),
      .edits = append(edits_, sampler.edits(vocab_)),
      .mask = append(masks_, sampler.mask()),
      .results = append(results_, std::vector<cuda::Ranked>(1 + best)),
      .wants_logprobs = settings.logprobs.has_value(),
  });
  samplers_.push_back(&sampler);
}

std::vector<int32_t> GpuSampler::draw(const Buffer& logits) {
  if (draws_.empty()) return {};
  if (inbox_.empty()) inbox_.push_back(gpu_->allocate(kUsualBytes));
  gpu_->make_room(outbox_, bytes_of(results_).size());
  const std::array parts{bytes_of(draws_), bytes_of(edits_), bytes_of(masks_)};
  const std::vector<Buffer> sent = gpu_->send(parts, inbox_);
  cuda::Sampling arguments{logits.data<float>(),         sent[0].data<cuda::Draw>(),
                           sent[1].data<cuda::Edit>(),   sent[2].data<uint8_t>(),
                           outbox_.data<cuda::Ranked>(), static_cast<int>(vocab_)};
  gpu_->launch("sample_rows", std::ssize(draws_), &arguments);
  gpu_->download({&outbox_, bytes_of(results_)});

  std::vector<int32_t> tokens;
  for (size_t i = 0; i < draws_.size(); ++i) {
    const auto [first, count] = draws_[i].results;
    const auto results = std::span(results_).subspan(first, count);
    require(kUnsound <= results[0].token && results[0].token < vocab_, Fault::device,
            "The sampling kernel drew ", results[0].token, ", which is not a token.");
    tokens.push_back(results[0].token);
    if (!draws_[i].wants_logprobs) continue;
    std::ranges::sort(results.subspan(1), {},
                      [](cuda::Ranked each) { return std::pair(-each.logprob, each.token); });
    samplers_[i]->logprobs.assign(results.begin(), results.end());
  }
  return tokens;
}

}  // namespace kvd
