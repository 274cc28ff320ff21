// All of compare.cpp's program. As one unit, the sources read the standard headers once.
#include "attention.cpp"
#include "base/reservation.cpp"
#include "compare.cpp"
#include "kernels/adapters.cpp"
#include "kernels/attention.cpp"
#include "kernels/linear.cpp"
#include "kernels/recurrent.cpp"
#include "kernels/team.cpp"
#include "linear.cpp"
#include "logits.cpp"
#include "recurrent.cpp"

// Last, since windows.h defines macros with common names.
#include "base/platform.cpp"
