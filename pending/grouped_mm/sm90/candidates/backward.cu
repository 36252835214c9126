#include "grouped.cuh"
