// Samplers and log-probabilities.
#include <algorithm>
#include <optional>

#include "base/error.h"
#include "bindings/bindings.h"
#include "kernels/table.h"
#include "sampling/ranking.h"
#include "sampling/sampler.h"

using namespace pybind11::literals;

namespace kvd {
namespace {

using Logits = py::array_t<float, py::array::c_style>;
using Mask = py::array_t<uint8_t, py::array::c_style>;

std::span<const float> row_of(const Logits& logits) {
  require(logits.ndim() == 1 && logits.size() > 0, Fault::request, "Expected one row of logits.");
  return {logits.data(), static_cast<size_t>(logits.size())};
}

auto logprobs(const Logits& array, int32_t token, Index count) {
  const auto logits = row_of(array);
  require(0 <= token && token < std::ssize(logits), Fault::request, "There is no token ", token);
  return without_gil([&] {
    require(is_sound(logits), Fault::request, "These logits are not sound.");
    const double normalizer = log_normalizer(logits);
    std::vector<int32_t> ids = best_tokens(logits, count);
    std::ranges::sort(ids, Better{logits});
    std::vector<std::pair<int32_t, double>> top;
    top.reserve(ids.size());
    for (const int32_t id : ids) top.emplace_back(id, logits[id] - normalizer);
    return std::pair(logits[token] - normalizer, top);
  });
}

auto drawn_logprobs(const Sampler& sampler) {
  std::vector<std::pair<int32_t, double>> pairs;
  pairs.reserve(sampler.logprobs.size());
  for (const auto& [token, logprob] : sampler.logprobs) pairs.emplace_back(token, logprob);
  return pairs;
}

auto biases(const Sampler& sampler, size_t vocab_size) {
  std::map<int32_t, float> found;
  for (const cuda::Edit& edit : sampler.edits(vocab_size)) found[edit.token] = edit.bias;
  return found;
}

void allow(Sampler& sampler, const std::optional<Mask>& mask) {
  sampler.allow(mask ? std::span(mask->data(), mask->size()) : std::span<const uint8_t>());
}

}  // namespace

void bind_sampling(py::module_& module) {
  module.attr("NO_TOKEN") = kNoToken;
  module.attr("UNSOUND") = kUnsound;
  module.attr("RACE_COLUMNS") = kColumns;
  module.def("logprobs", logprobs);
  const py::class_<Rule, std::shared_ptr<Rule>> rule(module, "Rule");
  py::class_<PhraseBias, std::shared_ptr<PhraseBias>>(module, "PhraseBias", rule)
      .def(py::init<const std::vector<PhraseBias::Phrase>&>());
  py::class_<NoRepeat, std::shared_ptr<NoRepeat>>(module, "NoRepeat", rule).def(py::init<size_t>());
  py::class_<BanAt, std::shared_ptr<BanAt>>(module, "BanAt", rule)
      .def(py::init<size_t, std::vector<int32_t>>());
  py::class_<Sampler>(module, "Sampler")
      .def(py::init([](const std::vector<int32_t>& prompt, double temperature, int64_t top_k,
                       double top_p, double min_p, float repetition_penalty, float presence_penalty,
                       float frequency_penalty, std::unordered_map<int32_t, float> logit_bias,
                       int64_t min_tokens, std::vector<int32_t> stop_ids, uint64_t seed,
                       Rules rules, Rules yielding_rules, std::optional<int64_t> logprobs) {
             return Sampler(
                 {temperature, top_k, top_p, min_p, repetition_penalty, presence_penalty,
                  frequency_penalty, std::move(logit_bias), min_tokens, std::move(stop_ids), seed,
                  std::move(rules), std::move(yielding_rules), logprobs},
                 prompt);
           }),
           "prompt"_a, "temperature"_a, "top_k"_a, "top_p"_a, "min_p"_a, "repetition_penalty"_a,
           "presence_penalty"_a, "frequency_penalty"_a, "logit_bias"_a, "min_tokens"_a,
           "stop_ids"_a, "seed"_a, "rules"_a = Rules(), "yielding_rules"_a = Rules(),
           "logprobs"_a = py::none())
      .def("accept", &Sampler::accept)
      .def("allow", allow)
      .def("biases", biases)
      .def_readwrite("reads_logits", &Sampler::reads_logits)
      .def_property_readonly("drawn_logprobs", drawn_logprobs)
      .def("draw", [](const Sampler& sampler, const Logits& logits) {
        return without_gil([&, row = row_of(logits)] { return sampler.draw(row); });
      });
}

}  // namespace kvd
