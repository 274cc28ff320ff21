#include "kernels/attention.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <vector>

#include "kernels/table.h"

namespace kvd {
namespace {

constexpr Index kBundleQueries = 48;

// Consecutive queries of one row and KV head, counted token by token and then head by head.
struct Bundle {
  Index row;
  Index kv_head;
  Index first;
  Index count;
  Range segments;  // those that any of the queries sees
  Index partials;  // where a split bundle keeps each segment's results, counted in partials
  Index finished;  // segments of a split bundle
};

constexpr Index kWhole = -1;

struct Task {
  size_t bundle;
  Index segment;  // or kWhole
};

class Pass : Attention {
 public:
  explicit Pass(const Attention& attention)
      : Attention(attention), group_(heads / kv_heads), tokens_(cumulative_lengths.back()) {}

  void compute(const Workers& workers, Reservation& scratch) {
    const Index shared = plan(workers.count() > 1);
    const Index stride = head.partial_floats();
    const Index own = 2 * kBundleQueries * stride;
    partials_ = scratch.at_least<float>(shared * stride + workers.count() * own +
                                        tokens_ * heads * head.padded());
    float* const private_partials = partials_ + shared * stride;
    queries_ = private_partials + workers.count() * own;

    workers.share(tokens_ * kv_heads,
                  [&](Index task, Index) { write(task / kv_heads, task % kv_heads); });
    workers.share(std::ssize(tasks_), [&](Index index, Index worker) {
      const Task& task = tasks_[index];
      const Task& next = tasks_[std::min<Index>(index + 1, std::ssize(tasks_) - 1)];
      const Bundle& following = bundles_[next.bundle];
      const SegmentPages upcoming =
          pages_of(following, next.segment == kWhole ? following.segments.begin : next.segment);
      if (task.segment == kWhole) {
        attend_whole(bundles_[task.bundle], upcoming, private_partials + worker * own);
      } else {
        attend_part(bundles_[task.bundle], task.segment, upcoming);
      }
    });
  }

 private:
  // Lists the tasks, and returns how many partials the split ones need.
  Index plan(bool may_split) {
    Index partials = 0;
    for (Index row = 0; row < std::ssize(past_lengths); ++row) {
      const Index queries = (cumulative_lengths[row + 1] - cumulative_lengths[row]) * group_;
      for (Index kv_head = 0; kv_head < kv_heads; ++kv_head) {
        // Later queries see more, and long tasks should start first.
        for (Index end = queries; end > 0; end -= kBundleQueries) {
          const Index count = std::min(end, kBundleQueries);
          const Range segments{seen(row, end - count).begin / kSegmentTokens,
                               ceil_div(seen(row, end - 1).end, kSegmentTokens)};
          // A row that is one bundle would keep few workers busy, so its segments become tasks.
          if (may_split && queries <= kBundleQueries && segments.size() > 1) {
            for (Index i = segments.begin; i < segments.end; ++i) {
              tasks_.push_back({bundles_.size(), i});
            }
            bundles_.push_back({row, kv_head, end - count, count, segments, partials, 0});
            partials += segments.size() * count;
          } else {
            tasks_.push_back({bundles_.size(), kWhole});
            bundles_.push_back({row, kv_head, end - count, count, segments, 0, 0});
          }
        }
      }
    }
    return partials;
  }

  // The tokens that a query sees.
  [[nodiscard]] Range seen(Index row, Index query) const {
    const Index end = past_lengths[row] + query / group_ + 1;
    return {window > 0 ? std::max<Index>(end - window, 0) : 0, end};
  }

  // Those of them that are in a segment, counted from its start. Its size is at most 0 if none is.
  [[nodiscard]] Range seen_in(Index segment, const Bundle& bundle, Index query) const {
    const Range all = seen(bundle.row, bundle.first + query);
    const Index start = segment * kSegmentTokens;
    return {std::max<Index>(all.begin - start, 0), std::min(all.end - start, kSegmentTokens)};
  }

  [[nodiscard]] std::byte* page(Index row, Index index, Index kv_head) const {
    const Index number = page_table[row * table_width + index];
    return cache + (number * kv_heads + kv_head) * 2 * head.plane_bytes();
  }

  [[nodiscard]] SegmentPages pages_of(const Bundle& bundle, Index segment) const {
    const Index last = (seen(bundle.row, bundle.first + bundle.count - 1).end - 1) / kPageTokens;
    SegmentPages pages;
    for (Index i = 0; i < kSegmentPages; ++i) {
      pages[i] = page(bundle.row, std::min(segment * kSegmentPages + i, last), bundle.kv_head);
    }
    return pages;
  }

  [[nodiscard]] float* queries_of(Index kv_head, Index token) const {
    return queries_ + (kv_head * tokens_ + token) * group_ * head.padded();
  }

  // Normalises, rotates and scales one head.
  void ready(Index token, const float* from, const float* norm, float factor,
             float* __restrict to) const {
    std::array<float, kMaxHeadSize> normalized;
    if (norm != nullptr) {
      simd_.normalize({from, from + head.size}, norm, epsilon, normalized.data());
      from = normalized.data();
    }
    const float* cos = rotary + token * 2 * rotary_pairs;
    const float* sin = cos + rotary_pairs;
    for (Index i = 0; i < rotary_pairs; ++i) {
      const float low = from[i];
      const float high = from[i + rotary_pairs];
      to[i] = (low * cos[i] - high * sin[i]) * factor;
      to[i + rotary_pairs] = (high * cos[i] + low * sin[i]) * factor;
    }
    for (Index i = 2 * rotary_pairs; i < head.size; ++i) to[i] = from[i] * factor;
  }

  // Readies the queries of one token and KV head, and puts its key and value in the cache.
  void write(Index token, Index kv_head) const {
    const Index row =
        std::ranges::upper_bound(cumulative_lengths, token) - cumulative_lengths.begin() - 1;
    const Index position = past_lengths[row] + token - cumulative_lengths[row];
    const float* source = qkv[token];
    const Index periods = growth_period > 0 ? position / growth_period : 0;
    const float factor =
        periods == 0 ? scale : scale * (1 + growth_rate * std::log1p(static_cast<float>(periods)));
    const Index balanced = key_gains != nullptr && head.type == CacheType::int8 ? head.size : 0;
    for (Index i = 0; i < group_; ++i) {
      float* query = queries_of(kv_head, token) + i * head.padded();
      ready(token, source + (kv_head * group_ + i) * head.size, query_norm, factor, query);
      for (Index d = 0; d < balanced; ++d) query[d] /= key_gains[kv_head * head.size + d];
      if (head.is_scaled()) simd_.round_query(head, query);
    }
    if (projections == 1) return;
    std::array<float, kMaxHeadSize> key, normalized;
    const float* value = source + (heads + (projections - 2) * kv_heads + kv_head) * head.size;
    if (value_norm != nullptr) {
      simd_.normalize({value, value + head.size}, value_norm, epsilon, normalized.data());
      value = normalized.data();
    }
    ready(token, source + (heads + kv_head) * head.size, key_norm, 1, key.data());
    for (Index d = 0; d < balanced; ++d) key[d] *= key_gains[kv_head * head.size + d];
    simd_.remember(head, key.data(), value, page(row, position / kPageTokens, kv_head),
                   position % kPageTokens);
  }

  // Fills the partials of the queries that reach this segment.
  void attend(const Bundle& bundle, Index index, const SegmentPages& upcoming,
              float* partials) const {
    std::array<Range, kBundleQueries> visible;
    Range reaching{0, bundle.count};
    for (Index i = 0; i < bundle.count; ++i) visible[i] = seen_in(index, bundle, i);
    while (visible[reaching.begin].size() <= 0) ++reaching.begin;
    while (visible[reaching.end - 1].size() <= 0) --reaching.end;
    simd_.attend({
        .head = head,
        .pages = pages_of(bundle, index),
        .upcoming = upcoming,
        .count = reaching.size(),
        .score_cap = score_cap,
        .queries = queries_of(bundle.kv_head, cumulative_lengths[bundle.row]) +
                   (bundle.first + reaching.begin) * head.padded(),
        .visible = visible.data() + reaching.begin,
        .partials = partials + reaching.begin * head.partial_floats(),
    });
  }

  void attend_whole(const Bundle& bundle, const SegmentPages& upcoming, float* totals) const {
    float* partials = totals + kBundleQueries * head.partial_floats();
    const auto [begin, end] = bundle.segments;
    for (Index index = begin; index < end; ++index) {
      attend(bundle, index, index + 1 < end ? pages_of(bundle, index + 1) : upcoming,
             index == begin ? totals : partials);
      if (index > begin) merge(bundle, index, partials, totals);
    }
    finish(bundle, totals);
  }

  void attend_part(Bundle& bundle, Index index, const SegmentPages& upcoming) const {
    float* totals = partials_ + bundle.partials * head.partial_floats();
    const Index stride = bundle.count * head.partial_floats();
    const auto [begin, end] = bundle.segments;
    attend(bundle, index, upcoming, totals + (index - begin) * stride);
    // Apple's libc++ has std::atomic_ref only in its latest releases.
    if (__atomic_add_fetch(&bundle.finished, 1, __ATOMIC_SEQ_CST) < end - begin) return;
    for (Index i = 1; i < end - begin; ++i) merge(bundle, begin + i, totals + i * stride, totals);
    finish(bundle, totals);
  }

  // A query's total starts as the partial of the first segment that it sees.
  void merge(const Bundle& bundle, Index index, const float* partials, float* totals) const {
    const Index stride = head.partial_floats();
    const Index start = index * kSegmentTokens;
    for (Index i = 0; i < bundle.count; ++i, partials += stride, totals += stride) {
      const Range tokens = seen(bundle.row, bundle.first + i);
      if (tokens.end <= start || tokens.begin >= start + kSegmentTokens) continue;
      if (tokens.begin < start) {
        simd_.merge(head, partials, totals);
      } else {
        std::copy_n(partials, stride, totals);
      }
    }
  }

  void finish(const Bundle& bundle, const float* totals) const {
    for (Index i = 0; i < bundle.count; ++i, totals += head.partial_floats()) {
      const Index query = bundle.first + i;
      const Index token = cumulative_lengths[bundle.row] + query / group_;
      const Index number = bundle.kv_head * group_ + query % group_;
      float* result = output + (token * heads + number) * head.size;
      const float sunk = sinks != nullptr ? std::exp(sinks[number] - totals[head.padded()]) : 0;
      const float inverse = 1 / (totals[head.padded() + 1] + sunk);
      for (Index d = 0; d < head.size; ++d) result[d] = totals[d] * inverse;
    }
  }

  const Kernels& simd_ = kernels();
  Index group_;
  Index tokens_;
  std::vector<Bundle> bundles_;
  std::vector<Task> tasks_;
  float* queries_ = nullptr;  // [KV head][token][group][head.padded()]
  float* partials_ = nullptr;
};

}  // namespace

void Attention::run(const Workers& workers, Reservation& scratch) const {
  Pass(*this).compute(workers, scratch);
}

void rotary_angles(Index position, std::span<const float> frequencies, float scale, float* angles) {
  const size_t pairs = frequencies.size();
  for (size_t i = 0; i < pairs; ++i) {
    const float angle = static_cast<float>(position) * frequencies[i];
    angles[i] = std::cos(angle) * scale;
    angles[pairs + i] = std::sin(angle) * scale;
  }
}

}  // namespace kvd
