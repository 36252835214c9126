#define WEIGHTED
#include "gated.cuh"
