// A list of stages, run in order under one team of threads. While one token is decoded, starting a
// node and its threads would take a tenth as long as running a stage.
#pragma once

#include <deque>

#include "kernels/thread_pool.h"
#include "ops/stage.h"

namespace kvd::ops {

class Stages {
 public:
  Stages(const OrtKernelInfo* info, Index threads);

  void run(OrtKernelContext* context);

 private:
  // Gives each result memory that no other needs until its last reader has run.
  void share_memory(const std::vector<Index>& last_readers);

  ThreadPool threads_;
  std::vector<std::unique_ptr<Stage>> stages_;
  std::vector<Result> results_;
  std::deque<Reservation> memory_;
  Reservation scratch_;
};

}  // namespace kvd::ops
