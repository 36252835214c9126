// The kernels are shared. mainloop.cuh and epilogue_warps.cuh give their warps' roles and barriers.
#include "_shared/gemm/gated.cuh"
