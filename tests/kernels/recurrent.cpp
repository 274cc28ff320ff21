// The convolution, both scans, and the rows' mix, over sizes that leave vectors part full.
#include "checks.h"

namespace kvd::test {
namespace {

constexpr Index kTokens = 21;
constexpr float kStateTolerance = 1e-5F;

// Runs one row that is cut at these places, and returns its output and then its last state.
template <class Layer, class Run>
Values in_pieces(Layer layer, Index width, Index floats, std::vector<Index> cuts, Run run) {
  Values output(kTokens * width), memory(2 * floats, NAN);
  std::array<int32_t, 1> read{-1};
  for (Index start = 0; const Index end : cuts) {
    const std::array<int32_t, 2> starts{0, static_cast<int32_t>(end - start)};
    std::vector<int32_t> writes(end - start, -1);
    writes.back() = read[0] == 0 ? 1 : 0;
    layer.slots = {memory.data(), floats, starts, read, writes};
    layer.output = &output[start * width];
    run(layer, Range{start, end});
    read[0] = writes.back();
    start = end;
  }
  output.insert(output.end(), &memory[read[0] * floats], &memory[read[0] * floats] + floats);
  return output;
}

template <class Layer, class Run>
void check_pieces(const Kernels& tested, const Layer& layer, Index width, Index floats, Run run,
                  const std::string& name) {
  use(reference());
  const Values expected = in_pieces(layer, width, floats, {kTokens}, run);
  use(tested);
  const Values whole = in_pieces(layer, width, floats, {kTokens}, run);
  expect_close(whole, expected, kStateTolerance, name);
  expect_same(in_pieces(layer, width, floats, {1, 2, 4, 13, kTokens}, run), whole, name + ", cut");
}

Columns part_of(const Values& values, Range tokens) {
  const Index stride = std::ssize(values) / kTokens;
  return {&values[tokens.begin * stride], tokens.size(), stride};
}

void check_convolution(const Kernels& tested, Index channels, Index taps, Random& random) {
  const Values input = random.reals(kTokens * (channels + 3), 2);
  const Values weights = random.reals(taps * channels, 1), bias = random.reals(channels, 1);
  const Convolution layer{channels, taps, Activation::silu, weights.data(), bias.data(), {},
                          {},       {}};
  const auto run = [&](Convolution piece, Range tokens) {
    piece.input = part_of(input, tokens);
    piece.run(threads(1 + tokens.begin % 3));
  };
  check_pieces(tested, layer, channels, (taps - 1) * channels, run, "convolution");
}

void check_scan(const Kernels& tested, Index key_size, Index value_size, bool is_delta,
                Random& random) {
  Scan layer{};
  layer.heads = 4;
  layer.key_heads = 2;
  layer.key_size = key_size;
  layer.value_size = value_size;
  const auto tokens_of = [&](Index width) { return random.reals(kTokens * width, 1); };
  const Values query = tokens_of(2 * key_size), key = tokens_of(2 * key_size);
  const Values value = tokens_of(4 * value_size), decay = tokens_of(4), rate = tokens_of(4);
  const Values vectors = random.reals(12, 2);
  layer.decay_bias = &vectors[0];
  layer.decay_log = &vectors[4];
  layer.skip = is_delta ? nullptr : &vectors[8];
  Reservation scratch;
  const auto run = [&](Scan piece, Range tokens) {
    piece.query = part_of(query, tokens);
    piece.key = part_of(key, tokens);
    piece.value = part_of(value, tokens);
    piece.decay = part_of(decay, tokens);
    if (is_delta) piece.rate = part_of(rate, tokens);
    piece.run(threads(1 + tokens.begin % 3), scratch);
  };
  check_pieces(tested, layer, 4 * value_size, 4 * layer.strips() * layer.strip_floats(), run,
               is_delta ? "delta rule" : "Mamba-2");
}

void check_mix(const Kernels& tested, Index group, Index gate_width, Random& random) {
  const Index width = 3 * group;
  const Values input = random.reals(width, 3), weight = random.reals(group, 2);
  const Values gate = random.reals(width, 4), residual = random.reals(width, 1);
  const auto run = [&](const Kernels& set) {
    Values output(width);
    set.mix({width,
             {input.data(), 1, 0},
             weight,
             group,
             1e-5F,
             {gate.data(), 1, 0},
             gate_width,
             Activation::sigmoid,
             0.7F,
             {residual.data(), 1, 0},
             output.data()},
            0);
    return output;
  };
  expect_close(run(tested), run(reference()), kStateTolerance, "mix");
}

}  // namespace

void check_recurrent(const Kernels& tested) {
  Random random;
  for (const Index size : {1, 7, 16, 33}) {
    check_convolution(tested, size, 2 + size % 4, random);
    for (const bool is_delta : {false, true}) check_scan(tested, 34 - size, size, is_delta, random);
    for (const Index gate_width : {Index{1}, 3 * size}) check_mix(tested, size, gate_width, random);
  }
}

}  // namespace kvd::test
