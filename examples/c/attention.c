/* Causal attention from plain C. With equal scores, each query gets the mean of the values so far.
 */
#include <cuda_runtime_api.h>
#include <stdio.h>
#include <warpmax/warpmax.h>

enum { TOKENS = 4, SIZE = 8, NO_GPU = 77 };

int main(void) {
  float host[3][TOKENS][SIZE] = {0}; /* q and k, which share their zeros, then v, then out */
  for (int token = 0; token < TOKENS; ++token) host[1][token][0] = 2.0F * (float)token;

  float(*device)[TOKENS][SIZE] = NULL;
  if (cudaMalloc((void**)&device, sizeof(host)) != cudaSuccess) {
    fprintf(stderr, "This example needs a GPU: %s\n", cudaGetErrorString(cudaGetLastError()));
    return NO_GPU;
  }
  cudaMemcpy(device, host, sizeof(host), cudaMemcpyHostToDevice);

  const warpmax_score_options options = {
      .struct_size = sizeof(options), .scale = 0.35, .causal = 1};
  const warpmax_attention_params params = {
      .struct_size = sizeof(params),
      .dtype = WARPMAX_FLOAT32,
      .batch = 1,
      .heads = 1,
      .key_heads = 1,
      .queries = TOKENS,
      .keys = TOKENS,
      .head_size = SIZE,
      .value_size = SIZE,
      .options = &options,
      .q = {.data = device[0], .row_stride = SIZE},
      .k = {.data = device[0], .row_stride = SIZE},
      .v = {.data = device[1], .row_stride = SIZE},
      .out = {.data = device[2], .row_stride = SIZE},
  };
  if (warpmax_attention_forward(&params, NULL) != WARPMAX_OK) {
    fprintf(stderr, "warpmax: %s\n", warpmax_last_error());
    return 1;
  }
  if (cudaMemcpy(host, device, sizeof(host), cudaMemcpyDeviceToHost) != cudaSuccess) return 1;
  cudaFree(device);

  int wrong = 0;
  for (int token = 0; token < TOKENS; ++token) {
    const float error = host[2][token][0] - (float)token;
    printf("token %d: %g\n", token, host[2][token][0]);
    wrong |= !(error * error < 1e-10F);
  }
  return wrong;
}
