// The "kvdecode" domain for one session. Its one op, Stages, takes any tensors. It gives its last
// stage's result, and then the caches that its stages write in place.
#pragma once

#include "ort/tensor.h"

namespace kvd::ops {

// ORT hands the address of the callbacks back to them, which is how they find the rest.
class Domain : ort::CustomOp {
 public:
  explicit Domain(Index threads);
  Domain(const Domain&) = delete;
  Domain& operator=(const Domain&) = delete;

  [[nodiscard]] OrtCustomOpDomain* handle() const { return handle_.get(); }

 private:
  Index threads_;
  ort::Owned<OrtCustomOpDomain> handle_;
};

}  // namespace kvd::ops
