// `HopperGemm` launches the shared mainloop, for calls that queued.cuh does not take.
#if M_GROUPED_GEMM || K_GROUPED_GEMM
#include "_shared/gemm/grouped.cuh"
#else
#include "grouped_mm/sm90/queued.cuh"
#endif
