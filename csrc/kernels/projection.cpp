#include "kernels/projection.h"

#include "kernels/table.h"

namespace kvd {

void Projection::project(const Workers& workers, Reservation& scratch) const {
  if (post_norm == nullptr && scale == 1 && cap == 0) return run(workers, scratch);

  Linear product = *this;
  product.residual = nullptr;
  product.run(workers, scratch);
  const Kernels& simd = kernels();
  workers.share(rows, [&](Index row, Index) {
    const std::span values(output + row * outputs, outputs);
    if (post_norm != nullptr) simd.normalize(values, post_norm, epsilon, values.data());
    if (scale != 1) {
      for (float& value : values) value *= scale;
    }
    if (cap != 0) simd.cap(values, cap);
    if (residual == nullptr) return;
    for (Index i = 0; i < outputs; ++i) values[i] += residual[row * outputs + i];
  });
}

}  // namespace kvd
