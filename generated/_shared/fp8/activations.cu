// Quantises a matrix, whose rows `gather` may name.
#include "_shared/fp8/activations.cuh"

extern "C" __global__ void __launch_bounds__(256, 4)
    fp8_activations(const ELEMENT* source, i64 stride, const int* gather, int width, int run, GROUPS_PARAMETERS,
                    BLOCKED_PARAMETERS(by_rows), BLOCKED_PARAMETERS(by_columns), int fills, int follows) {
  enter_kernel(follows);
  for_each_tile<false>(GROUPS, width, run, fills, [&](TilePlace place) {
    int sources[8];
#pragma unroll
    for (int r = 0; r < 8; ++r) sources[r] = gather && place.has(r) ? gather[place.row() + r] : place.row() + r;
    Patch<ELEMENT> patch;
#pragma unroll
    for (int r = 0; r < 8; ++r) patch[r] = load_chunk(place.has(r), source + sources[r] * stride + place.column());
    quantise_tile<STAGES_COLUMNS>(patch, place, BLOCKED(by_rows), BLOCKED(by_columns));
  });
  leave_kernel(follows);
}
