#include "runner/feed.h"

#include <algorithm>
#include <cstring>

#include "kernels/attention.h"

namespace kvd {
namespace {

using ort::Type;
using signature::Layout;
using signature::Role;

template <class T>
void put(std::byte* cell, T value) {
  std::memcpy(cell, &value, sizeof value);
}

template <class T>
T get(const void* cells, Index index) {
  return static_cast<const T*>(cells)[index];
}

void write(Type type, std::byte* cell, double value) {
  switch (type) {
    case Type::int64:
      return put(cell, static_cast<int64_t>(value));
    case Type::int32:
      return put(cell, static_cast<int32_t>(value));
    case Type::float64:
      return put(cell, value);
    case Type::float32:
      return put(cell, static_cast<float>(value));
    case Type::float16:
      return put(cell, narrow(static_cast<float>(value)));
    case Type::bfloat16:
      return put(cell, narrow_bfloat(static_cast<float>(value)));
    default:
      return put(cell, static_cast<int8_t>(value));
  }
}

void read(const ort::Tensor& tensor, Index start, std::span<float> to) {
  const auto convert = [&](auto at) {
    for (Index i = 0; i < std::ssize(to); ++i) to[i] = at(start + i);
  };
  const void* from = tensor.data;
  switch (tensor.type) {
    case Type::float32:
      return convert([from](Index i) { return get<float>(from, i); });
    case Type::float64:
      return convert([from](Index i) { return static_cast<float>(get<double>(from, i)); });
    case Type::float16:
      return convert([from](Index i) { return widen(get<Half>(from, i)); });
    case Type::bfloat16:
      return convert([from](Index i) { return widen_bfloat(get<uint16_t>(from, i)); });
    default:
      fail(Fault::model, "The graph's output is not of a floating-point type.");
  }
}

}  // namespace

std::byte* History::at(std::span<const int32_t> pages, Index position) const {
  const Index slot = pages[position / kPageTokens] * kPageTokens + position % kPageTokens;
  return &memory.bytes[slot * token_bytes];
}

Index Feed::size(Index axis) const {
  if (axis == signature::kBatch) return std::ssize(pieces);
  if (axis == signature::kNew) return fed();
  if (axis != signature::kTotal) return axis;
  if (signature.layout == Layout::scattered) return bank->columns;
  if (signature.layout == Layout::growing || signature.layout == Layout::rolling) {
    return bank->columns + fed();
  }
  return std::ranges::max(pieces, {}, &Piece::position).position + fed();
}

bool Feed::sees(const signature::Input& mask, Place place) const {
  const Piece& piece = pieces[place.lane];
  const Index position = place.column - (bank != nullptr ? bank->lanes[place.lane].offset : 0);
  if (std::ranges::find(mask.axes, signature::kNew) == mask.axes.end()) {
    return 0 <= position && position < piece.end();
  }
  const Index distance = piece.position + place.token - position;
  return position >= 0 && distance >= 0 &&
         (mask.sliding_window == 0 || distance < mask.sliding_window);
}

double Feed::value(const signature::Input& input, Place place) const {
  const Piece& piece = pieces[place.lane];
  const auto plus_offset = [&](Index number) { return static_cast<double>(number + input.offset); };
  // Padding repeats the last token.
  const auto token = [&] {
    return history.at(piece.pages, piece.position + std::min(place.token, piece.count - 1));
  };
  switch (input.role) {
    case Role::ids:
      return piece.pages.empty() ? 0 : get<int32_t>(token(), 0);
    case Role::hidden:
      return piece.pages.empty() ? 0 : get<float>(token(), place.feature);
    case Role::positions:
      return plus_offset(std::min(piece.position + place.token, signature.max_length - 1) +
                         piece.position_offset);
    case Role::mask:
      return sees(input, place) ? input.visible : input.blocked;
    case Role::new_mask:
      return place.token < piece.count ? 1 : 0;
    case Role::has_past:
      return piece.position > 0 ? 1 : 0;
    case Role::past_length:
      return plus_offset(piece.position);
    case Role::new_length:
      return plus_offset(piece.count);
    case Role::total_length:
      // With no batch axis, it is the longest.
      return plus_offset(std::ranges::count(input.axes, signature::kBatch) != 0
                             ? piece.end()
                             : std::ranges::max(pieces, {}, &Piece::position).end());
    case Role::first_result:
      return static_cast<double>(
          std::clamp<Index>(piece.first_result - piece.position, 0, piece.count - 1));
    case Role::capacity:
      return plus_offset(bank != nullptr ? bank->columns : 0);
    case Role::adapters:
      return piece.adapter;
    default:  // zeros, or a role of the paged layout
      break;
  }
  return 0;
}

HostInput Feed::input(const signature::Input& input, Reservation& memory) const {
  std::vector<Index> shape;
  shape.reserve(input.axes.size());
  for (const Index axis : input.axes) shape.push_back(size(axis));
  const Index cell_bytes = ort::size_of(input.type);
  auto* cell = memory.at_least<std::byte>(ort::elements(shape) * cell_bytes + 1);

  const auto fill = [&](const auto& self, size_t depth, Place place) -> void {
    if (depth == shape.size()) {
      write(input.type, cell, value(input, place));
      cell += cell_bytes;
      return;
    }
    const Index axis = input.axes[depth];
    Index& along = axis == signature::kBatch   ? place.lane
                   : axis == signature::kNew   ? place.token
                   : axis == signature::kTotal ? place.column
                                               : place.feature;
    for (along = 0; along < shape[depth]; ++along) self(self, depth + 1, place);
  };
  fill(fill, 0, {});
  return {input.name.c_str(), input.type, shape, {memory.data(), cell}};
}

void Feed::collect(const ort::Tensor& output) const {
  const Index lanes = std::ssize(pieces);
  const Index width = signature.width;
  const Index rows = ort::elements(output.shape) / (lanes * width);
  for (Index lane = 0; lane < lanes; ++lane) {
    const Piece& piece = pieces[lane];
    // The output's rows are those of the last tokens, however many it has.
    const Index last = call.last_only ? piece.count : fed();
    for (Index position = std::max(piece.first_result, piece.position); position < piece.end();
         ++position) {
      const Index row = position - piece.position - (last - rows);
      require(0 <= row && row < rows && output.shape.back() == width, Fault::model, "The output ",
              call.output, " does not have a row of ", width, " values for each token.");
      read(output, (call.time_first ? row * lanes + lane : lane * rows + row) * width,
           {piece.results + (position - piece.first_result) * width, static_cast<size_t>(width)});
    }
  }
}

}  // namespace kvd
