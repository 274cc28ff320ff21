// Linear in every format, norm and activation, over shapes that leave tiles and blocks part full.
#include <algorithm>
#include <cstring>
#include <optional>

#include "checks.h"

namespace kvd::test {
namespace {

constexpr Index kRows = 27;  // two of the tallest register tile, and a remainder
constexpr float kLinearTolerance = 3e-6F;
constexpr float kAdaptedTolerance = 3e-4F;  // a last bit can move a 16-bit integer by one
constexpr float kUnwritten = 12345;

struct Shape {
  Index inputs;
  Index outputs;
};
constexpr std::array<Shape, 7> kShapes{
    {{33, 17}, {1, 1}, {64, 32}, {95, 41}, {15, 7}, {48, 24}, {161, 9}}};

// Random weights of about 1 / sqrt(inputs). Integer formats take every value, the extremes too.
std::vector<std::byte> random_weights(const Matrix& matrix, Random& random) {
  std::vector<std::byte> bytes(matrix.bytes());
  const float reach = 1 / std::sqrt(static_cast<float>(matrix.inputs));
  const Index offset = matrix.format->minimum ? 1 << matrix.format->bits : matrix.format->offset();
  for (Index at = 0; at < matrix.bytes();) {
    const auto put = [&](auto value) {
      std::memcpy(&bytes[at], &value, sizeof value);
      at += sizeof value;
    };
    const Index in_run = at % matrix.tile_bytes() % matrix.format->bytes_of(kBlocksInRun);
    if (matrix.format->bits == 32) {
      put(random.real(reach));
    } else if (matrix.format->grid == Grid::floating) {
      put(narrow(random.real(reach)));
    } else if (matrix.format->grid == Grid::bfloat) {
      put(narrow_bfloat(random.real(reach)));
    } else if (matrix.format->takes_words()) {
      const bool is_scale =
          at % matrix.tile_bytes() >= matrix.tile_bytes() - matrix.format->trailer_bytes();
      is_scale ? put(random.real(reach / 2890))
               : put(static_cast<int16_t>(random.below(5781) - 2890));
    } else if (matrix.format->rotated && offset == 128 &&
               at % matrix.format->block_bytes() >= matrix.format->values_start()) {
      put(static_cast<uint8_t>(at % 64 < 4 ? 198
                                           : 58 + random.below(141)));  // 8 x 70 x 70 < 198 x 198
    } else if (in_run < matrix.format->factor_bytes()) {
      put(narrow(random.real(reach / static_cast<float>(64 * offset))));
    } else if (const Index place =
                   (in_run - matrix.format->factor_bytes()) % matrix.format->block_bytes();
               place >= matrix.format->values_start()) {
      put(static_cast<uint8_t>(at % 64 < 4 ? 255 : random.below(256)));
    } else if (matrix.format->runs) {
      put(static_cast<int8_t>(random.below(256) - 128));
    } else if (matrix.format->zero_point &&
               place % matrix.format->header_bytes() >= matrix.format->scale_bytes()) {
      put(static_cast<int8_t>(random.below(2 * offset) - offset));
    } else if (matrix.format->grid == Grid::fp4) {
      put(static_cast<int8_t>(-6 - random.below(3)));
    } else if (matrix.format->scale_bits == 32) {
      put(random.real(reach / static_cast<float>(offset)));
    } else {
      put(narrow(random.real(2 * reach / static_cast<float>(offset))));
    }
  }
  return bytes;
}

// Sixteenths, mirrored about their mean. A norm's sums are then exact in any order, so that no
// difference in a last bit can grow into a whole step of quantisation.
Values exact_rows(Index width, Random& random) {
  const auto draw = [&](Index reach) {
    return static_cast<float>(random.below(2 * reach) - reach);
  };
  Values rows(kRows * width);
  for (Index row = 0; row < kRows; ++row) {
    float* values = &rows[row * width];
    const float mean = draw(8) / 16;
    std::fill_n(values, width, mean);
    for (Index i = 0; i < width / 2; ++i) {
      const float step = draw(32) / 16;
      values[i] += step;
      values[width - 1 - i] -= step;
    }
  }
  return rows;
}

class Layer {
 public:
  Layer(const Format& format, Norm norm, Activation activation, bool gated, Shape shape,
        Random& random)
      : name_("linear: format " + std::to_string(&format - kFormats.data()) + ", norm " +
              std::to_string(int(norm)) + ", activation " + std::to_string(int(activation)) +
              (gated ? " gated, " : ", ") + std::to_string(shape.inputs) + " x " +
              std::to_string(shape.outputs)),
        shape_(shape) {
    const Index tiles = ceil_div(shape.outputs, gated ? kTile / 2 : kTile);
    linear_.weights = {&format, shape.inputs, tiles, nullptr};
    if (format.takes_bytes()) linear_.weights.passes += random.below(2);
    weights_ = random_weights(linear_.weights, random);
    linear_.weights.data = weights_.data();
    for (Index i = shape.inputs; i > 0; --i)
      order_.push_back(static_cast<int32_t>(i % shape.inputs));
    if (random.below(3) == 0) linear_.weights.order = order_.data();
    linear_.outputs = shape.outputs;
    linear_.norm = norm;
    linear_.epsilon = 1e-5F;
    linear_.activation = activation;
    linear_.gated = gated;
    linear_.limit = activation == Activation::sigmoid ? 1.5F : 0;
    linear_.alpha = 1.702F;

    input_ = format.grid >= Grid::integer && norm != Norm::none
                 ? exact_rows(shape.inputs, random)
                 : random.reals(kRows * shape.inputs, 2);
    std::fill_n(&input_[2 * shape.inputs], shape.inputs, 0.0F);
    std::fill_n(&input_[3 * shape.inputs], shape.inputs, 0.75F);  // the largest sums of pairs
    input_[kNanRow * shape.inputs + random.below(shape.inputs)] = NAN;
    input_[8 * shape.inputs + random.below(shape.inputs)] = -INFINITY;

    const auto perhaps = [&](Values& values, Index count, float reach) -> const float* {
      values = random.reals(count, reach);
      return random.below(2) == 0 ? nullptr : values.data();
    };
    norm_weight_ = random.reals(shape.inputs, 1.5F);
    linear_.norm_weight = norm_weight_.data();
    linear_.norm_bias = perhaps(norm_bias_, shape.inputs, 0.5F);
    linear_.bias = perhaps(bias_, tiles * kTile, 2);
    linear_.residual = perhaps(residual_, kRows * shape.outputs, 1);
  }

  // Two rows in three get one of two adapters, of which one has gains and leaves a module alone.
  void adapt(Random& random) {
    const Index tiles = linear_.weights.tiles;
    ends_ = {int32_t(shape_.outputs / 3), int32_t(shape_.outputs)};
    if (linear_.gated) ends_ = {kTile / 2, kTile};
    const Format* words = std::ranges::find(kFormats, kWords);
    Matrix down{words, shape_.inputs, 3, nullptr};
    down_ = random_weights(down, random);
    down.data = down_.data();
    up_ = random_weights({words, 3 * kBlock / 2, tiles, nullptr}, random);
    gains_ = random.reals(tiles * kTile, 2);
    // A tile of two blocks has the layout of one of depth 4.
    adapters_ = {{{{0, 1}, {1, 3}}, down, up_.data(), 4, nullptr},
                 {{{0, 0}, {0, 3}}, down, up_.data(), 4, gains_.data()}};
    for (Index row = 0; row < kRows; ++row) {
      of_rows_.push_back(row % 3 == 0 ? nullptr : &adapters_[row % 3 - 1]);
    }
    name_ += ", adapted";
  }

  Values run(const Kernels& set, Range rows, Index workers) {
    Linear linear = linear_;
    linear.rows = rows.end - rows.begin;
    linear.input = &input_[rows.begin * shape_.inputs];
    if (linear.residual != nullptr) linear.residual += rows.begin * shape_.outputs;
    Values output(linear.rows * shape_.outputs + kTile, kUnwritten);
    linear.output = output.data();
    std::optional<AdaptedRows> adapted;
    if (!adapters_.empty()) {
      const auto own = std::span(of_rows_).subspan(rows.begin, rows.size());
      linear.adapted = &adapted.emplace(own, ends_, workers);
    }
    use(set);
    linear.run(threads(workers), scratch_);
    expect(std::count(output.end() - kTile, output.end(), kUnwritten) == kTile,
           name_ + ": wrote past the output");
    output.resize(output.size() - kTile);
    return output;
  }

  // Compares all rows with the reference, and returns them.
  Values check_whole(const Kernels& tested) {
    const Values whole = run(tested, {0, kRows}, 1);
    expect_close(whole, run(reference(), {0, kRows}, 1),
                 adapters_.empty() ? kLinearTolerance : kAdaptedTolerance, name_);
    for (const float value : rows_of(whole, {kNanRow, kNanRow + 1})) {
      expect(std::isnan(value), name_ + ": a NaN was lost");
    }
    return whole;
  }

  void check_part(const Kernels& tested, const Values& whole, Range rows, Index workers) {
    expect_same(run(tested, rows, workers), rows_of(whole, rows),
                name_ + ", " + std::to_string(rows.end - rows.begin) + " rows on " +
                    std::to_string(workers) + " workers");
  }

 private:
  static constexpr Index kNanRow = 5;

  [[nodiscard]] std::span<const float> rows_of(const Values& whole, Range rows) const {
    return {&whole[rows.begin * shape_.outputs], size_t((rows.end - rows.begin) * shape_.outputs)};
  }

  std::string name_;
  Shape shape_;
  Linear linear_{};
  std::vector<std::byte> weights_;
  std::vector<int32_t> order_;
  Values input_, norm_weight_, norm_bias_, bias_, residual_;
  std::vector<Adapter> adapters_;
  std::vector<const Adapter*> of_rows_;
  std::vector<int32_t> ends_;
  std::vector<std::byte> down_, up_;
  Values gains_;
  Reservation scratch_;
};

void check_options(const Kernels& tested, const Format& format, Random& random) {
  size_t turn = &format - kFormats.data();
  for (const Norm norm : {Norm::none, Norm::rms, Norm::layer}) {
    for (const Activation activation :
         {Activation::none, Activation::silu, Activation::gelu, Activation::gelu_tanh,
          Activation::relu, Activation::sigmoid}) {
      for (const bool gated : {false, true}) {
        Layer layer(format, norm, activation, gated, kShapes[turn++ % kShapes.size()], random);
        const Values whole = layer.check_whole(tested);
        const Index first = random.below(kRows - 6);
        layer.check_part(tested, whole, {first, first + 1 + random.below(6)}, 1 + random.below(3));
      }
    }
  }
}

// Every height of register tile, and with it every width that a strip of tiles can leave.
void check_tiles(const Kernels& tested, const Format& format, Random& random) {
  for (const Index tiles : {5, 6, 7, 37}) {
    Layer layer(format, Norm::none, Activation::none, false, {35, tiles * kTile - 3}, random);
    const Values whole = layer.check_whole(tested);
    for (Index rows = 1; rows <= 13; ++rows) {
      layer.check_part(tested, whole, {rows, 2 * rows}, 1);
      if (tiles == 7) layer.check_part(tested, whole, {0, rows}, 2 + rows % 7);
    }
  }
}

// Inputs that take several slabs, in each order that tiles are visited in.
void check_slabs(const Kernels& tested, const Format& format, Random& random) {
  const Index inputs = 11'000 / format.bits + 3;
  Layer layer(format, Norm::none, Activation::none, false, {inputs, 5 * kTile}, random);
  const Values whole = layer.check_whole(tested);
  for (const Index rows : {1, 3, 7}) layer.check_part(tested, whole, {9, 9 + rows}, 1);
}

void check_adapters(const Kernels& tested, const Format& format, Random& random) {
  for (const bool gated : {false, true}) {
    Layer layer(format, Norm::none, Activation::silu, gated, {300, 77}, random);
    layer.adapt(random);
    const Values whole = layer.check_whole(tested);
    for (const Index rows : {1, 2, 3, 7, 20}) layer.check_part(tested, whole, {1, 1 + rows}, 3);
  }
}

}  // namespace

void check_linear(const Kernels& tested) {
  Random random;
  for (const Format& format : kFormats) {
    check_options(tested, format, random);
    check_tiles(tested, format, random);
    check_slabs(tested, format, random);
  }
  for (const Format& format : std::span(kFormats).first(5)) check_adapters(tested, format, random);
}

}  // namespace kvd::test
