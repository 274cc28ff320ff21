// What the host hands to kvdecode's CUDA kernels. NVRTC has no standard headers, so this folder
// uses none.
#pragma once

namespace kvd::cuda {

using Word = unsigned long long;

constexpr int kThreads = 1024;  // in each block
constexpr int kColumns = 256;   // of the race
constexpr int kIdBits = 21;     // a larger vocabulary is sampled on the host
constexpr int kNoToken = -1;
constexpr int kUnsound = -2;

// What happens to one token's logit before a draw, in this order.
struct Edit {
  int token = 0;
  float bias = 0;        // is added
  float repetition = 1;  // divides a positive logit, and multiplies any other
  float penalty = 0;     // is taken off
  float original = 0;    // for the kernel to put back
};

// A part of one of the arrays in `Sampling`.
struct Span {
  int first;
  int count;
};

struct Draw {
  Word key;  // of the race
  double top_p;
  float min_p;
  float factor;  // multiplies the logits; 0 is greedy
  int top_k;     // 0 is off
  int row;       // of the logits
  Span edits;
  Span mask;     // empty if all tokens are allowed
  Span results;  // the token, and then as many of the best tokens as fit, in any order
  bool wants_logprobs;
};

struct Ranked {
  int token;
  float logprob;
};

// A block for each draw.
struct Sampling {
  float* logits;
  const Draw* draws;
  Edit* edits;
  const unsigned char* masks;
  Ranked* results;
  int vocab;
};

// Consecutive rows of one buffer that go to consecutive rows of another.
struct Run {
  long long from;
  long long to;
  long long count;
};

// A block for each run.
struct Copying {
  const unsigned* from;
  unsigned* to;
  const Run* runs;
  long long row_words;
};

}  // namespace kvd::cuda
