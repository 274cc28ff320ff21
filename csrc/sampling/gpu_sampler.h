// Draws a batch's tokens where the logits are: one upload, one launch, and one copy of the results.
#pragma once

#include "device/gpu.h"
#include "sampling/sampler.h"

namespace kvd {

class GpuSampler {
 public:
  GpuSampler(std::shared_ptr<Gpu> gpu, Index vocab) : gpu_(std::move(gpu)), vocab_(vocab) {}

  [[nodiscard]] bool is_usable() const {
    return gpu_->has_kernels() && vocab_ <= 1 << cuda::kIdBits;
  }

  // These two only describe the draws, so they can run while the GPU makes the logits.
  void clear();
  void add(Sampler& sampler, Index row);
  // On the device's thread. Returns each draw's token, and leaves log-probabilities in the
  // samplers.
  std::vector<int32_t> draw(const Buffer& logits);

 private:
  std::shared_ptr<Gpu> gpu_;
  Index vocab_;
  std::vector<Sampler*> samplers_;
  std::vector<cuda::Draw> draws_;
  std::vector<cuda::Edit> edits_;
  std::vector<uint8_t> masks_;
  std::vector<cuda::Ranked> results_;
  std::vector<Buffer> inbox_;
  Buffer outbox_;
};

}  // namespace kvd
