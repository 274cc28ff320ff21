// The "kvdecode" domain of custom ops, for one session.
#pragma once

#include <list>

#include "ops/op.h"

namespace kvd::ops {

class Domain {
 public:
  explicit Domain(Index threads);
  Domain(const Domain&) = delete;
  Domain& operator=(const Domain&) = delete;

  [[nodiscard]] OrtCustomOpDomain* handle() const { return handle_.get(); }

  // ORT hands the address of the callbacks back to them, which is how they find the rest.
  struct Registration : ort::CustomOp {
    Schema schema;
    Workspace* workspace;
  };

 private:
  Workspace workspace_;
  std::list<Registration> registrations_;
  ort::Owned<OrtCustomOpDomain> handle_;
};

}  // namespace kvd::ops
