#include "grouped_mm/sm90/persistent.cuh"
