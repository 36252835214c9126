#include "gated.cuh"
