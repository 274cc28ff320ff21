// Compiled once per instruction set. KVD_VECTORS names the header that defines its vectors, and
// KVD_ISA the namespace that the kernels go into.
#include "kernels/table.h"

#include "kernels/simd/attention.h"
#include "kernels/simd/logits.h"
#include "kernels/simd/multiply.h"
#include "kernels/simd/peak.h"
#include "kernels/simd/prepare.h"
#include "kernels/simd/recurrent.h"
#include "kernels/simd/rows.h"

namespace kvd::KVD_ISA {

extern const Kernels table;
const Kernels table{
    .name = kName,
    .has_short_sums = kHasShortSums,
    .has_fast_words = kHasFastWords,
    .prepare = prepare,
    .multiply = multiply,
    .reduce = reduce,
    .remember = remember,
    .round_query = round_query,
    .attend = attend,
    .merge = merge,
    .convolve = convolve,
    .scan = scan,
    .mix = mix,
    .normalize = normalize,
    .cap = cap,
    .extremes = extremes,
    .find = find,
    .exponentiate = exponentiate,
    .sum_columns = sum_columns,
    .select = select,
    .exercise = exercise,
};

}  // namespace kvd::KVD_ISA
