// A few prepared rows times a few tiles of weights, with the sums in registers. matrix.h gives the
// weights' layout, and prepared.h the rows'.
#pragma once

#include <bit>

#include "kernels/prepared.h"
#include "kernels/simd/math.h"
#include "kernels/table.h"

namespace kvd::KVD_ISA {

// What to fetch during a register tile: each of its tiles' weights further on. If there are too few
// tiles for kStreams, each has several streams.
struct Prefetch {
  const std::byte* start;
  Index gap;   // between one tile's streams
  Index pace;  // bytes from one fetch of a stream to its next
};

// Where a register tile reads: some rows, and one or more tiles that lie `stride` bytes apart.
struct Operands {
  const std::byte* rows;
  Index row_bytes;
  const std::byte* weights;
  Index stride;
  Index blocks;
  Prefetch prefetch;
};

// Fetches weights from kStreams places in turn, whatever the number of tiles that are being read.
template <Format F, int Width>
class Fetcher {
 public:
  static constexpr Index kPlaces = Width == 3 ? 3 : kStreams;
  // Calls for each block, and how many of them go to each stream.
  static constexpr Index kRounds = ceil_div(Width * F.mean_block_bytes(), 64 * kPlaces);
  static constexpr Index kTurns = kRounds * kPlaces;

  explicit Fetcher(const Operands& in) : plan_(in.prefetch), stride_(in.stride) {}

  // `turn` counts the calls, and should be a constant.
  KVD_INLINE void operator()(Index turn) {
    const Index stream = turn % kPlaces;
    __builtin_prefetch(plan_.start + stream % Width * stride_ + stream / Width * plan_.gap);
    if (stream < kPlaces - 1) return;
    plan_.start += plan_.pace;
    asm("" : "+r"(plan_.start));  // or GCC keeps a pointer for each call, and spills them
  }

 private:
  Prefetch plan_;
  Index stride_;
};

template <Format F, int Rows, int Width>
KVD_INLINE inline void add_floats(const Operands& in, Sums<Rows, Width>& sums) {
  constexpr Index pair_bytes = 2 * F.block_bytes() / kBlock;
  constexpr int pairs = kStreams / Width;
  const std::byte* weights = in.weights;
  Fetcher<F, Width> fetch(in);
  for (Index k = 0; k < in.blocks * kBlock; k += Index{2} * pairs, weights += pairs * pair_bytes) {
    unroll<2 * pairs>([&](Index step) KVD_INLINE {
      const auto input = [&](int row) KVD_INLINE {
        return reinterpret_cast<const float*>(in.rows + row * in.row_bytes)[k + step];
      };
      accumulate<Rows, Width>(sums, input, [&](int i) KVD_INLINE {
        const std::byte* at = weights + step / 2 * pair_bytes + i * in.stride;
        if (F.bits == 32 || step % 2 == 0) fetch((F.bits == 32 ? step : step / 2) * Width + i);
        if constexpr (F.grid == Grid::bfloat) {
          return step % 2 != 0 ? load_odd(at) : load_even(at);
        } else {
          using Weight = std::conditional_t<F.bits == 32, float, Half>;
          return load(reinterpret_cast<const Weight*>(at) + step % 2 * kTile);
        }
      });
      if constexpr (pairs > 1) keep_order();
    });
  }
}

template <Format F, int Rows, int Width>
KVD_INLINE inline void add_words(const Operands& in, Sums<Rows, Width>& sums) {
  constexpr int lines = 4;
  const std::byte* weights = in.weights;
  Fetcher<F, Width> fetch(in);
  for (Index start = 0; start < in.blocks * kBlock; start += kRun) {
    const auto run = [&](int row) KVD_INLINE -> const WordRun& {
      return reinterpret_cast<const WordRun*>(in.rows + row * in.row_bytes)[start / kRun];
    };
    std::array<std::array<WordDot, Width>, Rows> dots;
    const Index count = std::min(kRun, in.blocks * kBlock - start);
    for (Index k = 0; k < count; k += Index{2} * lines, weights += Index{64} * lines) {
      unroll<lines * Width>([&](Index step) KVD_INLINE {
        const Index line = step / Width;
        const Index i = step % Width;
        fetch(step);
        WordDot::Weights pairs =
            WordDot::load(reinterpret_cast<const int16_t*>(weights + i * in.stride + 64 * line));
        unroll<Rows>([&](int row)
                         KVD_INLINE { dots[row][i].add(pairs, &run(row).values[k + 2 * line]); });
        if (i + 1 == Width) keep_order();
      });
    }
    unroll<Rows * Width>([&](int n) KVD_INLINE {
      Floats& sum = sums[n / Width][n % Width];
      sum = fma(dots[n / Width][n % Width].total(), splat(run(n / Width).scale), sum);
    });
  }
}

template <Format F>
constexpr bool kChained = F.rotated && kHasShortSums;
template <Format F>
using DotOf = std::conditional_t<kChained<F>, ChainDot,
                                 std::conditional_t<F.offset() == 128, ByteDot, NibbleDot>>;
template <Format F>
using BlockOf = std::conditional_t<F.rotated, RotatedBlock, QuantizedBlock>;

// A group of four inputs, from planes of bits.
template <Format F>
KVD_INLINE inline auto from_planes(const std::byte* values, int group) {
  constexpr int low = F.low_bits();
  constexpr int high = F.bits - low;
  auto weights =
      NibbleDot::field(values + Index{64} * (group % low), group / low * low, (1 << low) - 1);
  if constexpr (high > 0) {
    const std::byte* line = values + Index{64} * (low + group % high);
    weights = NibbleDot::either(
        weights, NibbleDot::field(line, group / high * high - low, ((1 << high) - 1) << low));
  }
  if constexpr (F.has_table()) weights = ByteDot::look_up(weights, table_of(F.grid));
  return weights;
}

// Calls add(unpack, offset, group) for each group of four inputs in one part of a block. The
// group's weights are unpack(values + offset). `fetch()` is called once for each line.
template <Format F, class Fetch, class Add>
KVD_INLINE inline void for_each_group(int part, Fetch fetch, Add add) {
  constexpr bool has_planes = F.bits < 8 && !F.rotated;
  constexpr int steps = has_planes ? F.group / 4 : F.group * F.bits / 32;
  unroll<steps>([&](int i) KVD_INLINE {
    const int step = part * steps + i;
    const Index offset = Index{64} * step;
    if (!has_planes || step * F.bits % 8 < F.bits) fetch();
    if constexpr (has_planes) {
      const int group = F.parts() == 1 ? step / 2 + step % 2 * 4 : step;  // a line's two in turn
      add([group](const std::byte* at) KVD_INLINE { return from_planes<F>(at, group); }, 0,
          group % steps);
    } else if constexpr (F.bits == 8) {
      add([](const std::byte* at) KVD_INLINE { return ByteDot::load(at); }, offset,
          F.rotated ? i % 4 * 4 + i / 4 : i);
    } else {
      add([](const std::byte* at) KVD_INLINE { return NibbleDot::field(at, 0, 63); }, offset,
          i % 3 * 4 + i / 3);
      if (i % 3 < 2) return;
      add([](const std::byte* at) KVD_INLINE { return NibbleDot::tops(at); }, offset - 128,
          12 + i / 3);
    }
  });
}

// A header's scales, or from `place` kTile its minimums.
template <Format F>
KVD_INLINE inline Floats numbers_of(const std::byte* factors, const std::byte* header,
                                    Index place) {
  const auto* bytes = reinterpret_cast<const int8_t*>(header);
  if constexpr (F.grid == Grid::fp4) {
    return power_of_two(load(bytes));
  } else if constexpr (F.runs) {
    return load(bytes + place) * load(reinterpret_cast<const Half*>(factors) + place);
  } else {
    using Number = std::conditional_t<F.scale_bits == 32, float, Half>;
    return load(reinterpret_cast<const Number*>(header) + place);
  }
}

// Scales the dot products of one part of a block, and adds them to a sum.
template <Format F>
KVD_INLINE inline Floats add_scaled(Floats sum, Floats dots, const Floats& scales,
                                    const Floats& minimums, const BlockOf<F>& input) {
  if constexpr (F.minimum) sum = fma(minimums, splat(std::bit_cast<float>(input.correction)), sum);
  return fma(dots, scales * splat(input.scale), sum);
}

// The same, from the part's header.
template <Format F>
KVD_INLINE inline Floats add_scaled(Floats sum, Floats dots, const std::byte* factors,
                                    const std::byte* header, const BlockOf<F>& input) {
  if constexpr (F.zero_point) {
    // The correction is the inputs' sum times a power of two, so this is exact.
    const Floats zeros = load(reinterpret_cast<const int8_t*>(header + F.scale_bytes()));
    dots = fma(zeros * splat(1.0F / F.offset()), splat(static_cast<float>(input.correction)), dots);
  }
  const Floats scales = numbers_of<F>(factors, header, 0);
  return add_scaled<F>(sum, dots, scales,
                       F.minimum ? numbers_of<F>(factors, header, kTile) : scales, input);
}

// `Abreast` tiles at a time share each broadcast of the inputs.
template <Format F, int Rows, int Width, int Abreast>
KVD_INLINE inline void add_quantized(const Operands& in, Sums<Rows, Width>& sums) {
  constexpr int parts = F.parts();
  Fetcher<F, Width> fetcher(in);
  for (Index index = 0; index < in.blocks; ++index) {
    Index turn = 0;
    const auto fetch = [&]() KVD_INLINE {
      unroll<Abreast>([&](int) KVD_INLINE { fetcher(turn++); });
    };
    unroll<Width / Abreast * parts>([&](int step) KVD_INLINE {
      const int first = step / parts * Abreast;
      const int part = step % parts;
      const auto input = [&](int row) KVD_INLINE -> const BlockOf<F>& {
        const auto* blocks = reinterpret_cast<const BlockOf<F>*>(in.rows + row * in.row_bytes);
        return blocks[index * parts + part];
      };
      const auto tile = [&](int i) KVD_INLINE { return in.weights + (first + i) * in.stride; };
      const auto block = [&](int i) KVD_INLINE { return tile(i) + F.block_at(index); };
      std::array<std::array<DotOf<F>, Abreast>, Rows> dots;
      unroll<Rows * Abreast>([&](int i) KVD_INLINE {
        dots[i / Abreast][i % Abreast] = DotOf<F>(F.minimum ? 0 : input(i / Abreast).correction);
      });
      for_each_group<F>(part, fetch, [&](auto unpack, Index offset, Index group) KVD_INLINE {
        std::array<typename DotOf<F>::Weights, Abreast> weights;
        unroll<Abreast>(
            [&](int i) KVD_INLINE { weights[i] = unpack(block(i) + F.values_start() + offset); });
        unroll<Rows * Abreast>([&](int i) KVD_INLINE {
          const int row = i / Abreast;
          DotOf<F>& dot = dots[row][i % Abreast];
          if constexpr (kChained<F>) {
            if (group < 4) dot.open(&input(row).corrections[2 * group]);
          }
          dot.add(weights[i % Abreast], &input(row).values[4 * group]);
          if constexpr (kChained<F>) {
            if (group >= 12) dot.close();
          }
        });
        if constexpr (Abreast > 1 || F.rotated) keep_order();
      });
      constexpr Index spare =
          Fetcher<F, Width>::kTurns - Width * (F.block_bytes() - F.values_start()) / 64;
      unroll<spare>([&](int i) KVD_INLINE {
        if (i % (Width / Abreast * parts) == step) fetcher(turn++);
      });
      unroll<Rows * Abreast>([&](int n) KVD_INLINE {
        const int row = n / Abreast;
        const int i = n % Abreast;
        sums[row][first + i] =
            add_scaled<F>(sums[row][first + i], dots[row][i].total(), tile(i) + F.factors_at(index),
                          block(i) + part * F.header_bytes(), input(row));
      });
      keep_order();
    });
  }
}

// One part of a block, as add_quantized has it just before it multiplies.
template <Format F>
struct Unpacked {
  std::array<typename DotOf<F>::Weights, F.group / 4> weights;
  Floats scales;
  Floats minimums;
};

template <Format F>
[[gnu::flatten, gnu::noinline]] void unpack(const std::byte* tile, Index blocks, Unpacked<F>* to) {
  for (Index index = 0; index < blocks; ++index) {
    const std::byte* block = tile + F.block_at(index);
    unroll<F.parts()>([&](int part) KVD_INLINE {
      unroll<F.group / 4>([&](int i) KVD_INLINE {
        to->weights[i] = from_planes<F>(block + F.values_start(), part * F.group / 4 + i);
      });
      const std::byte* header = block + part * F.header_bytes();
      to->scales = numbers_of<F>(tile + F.factors_at(index), header, 0);
      if constexpr (F.minimum)
        to->minimums = numbers_of<F>(tile + F.factors_at(index), header, kTile);
      ++to;
    });
  }
}

// It gives the same bits as add_quantized.
template <Format F, int Rows>
KVD_INLINE inline void add_unpacked(const Operands& in, Sums<Rows, 1>& sums) {
  const auto* parts = reinterpret_cast<const Unpacked<F>*>(in.weights);
  Fetcher<F, 1> fetch(in);
  for (Index index = 0; index < in.blocks * F.parts(); ++index) {
    if (index % F.parts() == 0) unroll<Fetcher<F, 1>::kTurns>([&](int i) KVD_INLINE { fetch(i); });
    const auto input = [&](int row) KVD_INLINE -> const QuantizedBlock& {
      return reinterpret_cast<const QuantizedBlock*>(in.rows + row * in.row_bytes)[index];
    };
    std::array<DotOf<F>, Rows> dots;
    unroll<Rows>([&](int row)
                     KVD_INLINE { dots[row] = DotOf<F>(F.minimum ? 0 : input(row).correction); });
    unroll<F.group / 4>([&](Index group) KVD_INLINE {
      const auto& weights = parts[index].weights[group];
      unroll<Rows>([&](int row)
                       KVD_INLINE { dots[row].add(weights, &input(row).values[4 * group]); });
    });
    unroll<Rows>([&](int row) KVD_INLINE {
      sums[row][0] = add_scaled<F>(sums[row][0], dots[row].total(), parts[index].scales,
                                   parts[index].minimums, input(row));
    });
    keep_order();
  }
}

// Where sums are kept: [tile][row][16], with tiles `stride` floats apart.
struct Totals {
  float* data;
  Index stride;
  bool are_new;  // then they count as zeros
};

template <Format F, int Rows, int Width, bool IsUnpacked = false>
[[gnu::flatten, gnu::noinline]] void add_tile(const Operands in, const Totals totals) {
  const auto place = [&](int n) KVD_INLINE {
    return totals.data + n / Rows * totals.stride + n % Rows * kTile;
  };
  Sums<Rows, Width> sums{};
  if (!totals.are_new)
    unroll<Rows * Width>([&](int n) KVD_INLINE { sums[n % Rows][n / Rows] = load(place(n)); });
  if constexpr (IsUnpacked) {
    add_unpacked<F, Rows>(in, sums);
  } else if constexpr (F.takes_bytes()) {
    constexpr int abreast = Rows > 2 ? kAbreast : kAbreastForFew;
    add_quantized<F, Rows, Width, Width % abreast == 0 ? abreast : 1>(in, sums);
  } else if constexpr (F.takes_words()) {
    add_words<F, Rows, Width>(in, sums);
  } else {
    add_floats<F, Rows, Width>(in, sums);
  }
  unroll<Rows * Width>([&](int n) KVD_INLINE { store(place(n), sums[n % Rows][n / Rows]); });
}

}  // namespace kvd::KVD_ISA
