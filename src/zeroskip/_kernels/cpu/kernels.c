// The library's entries. Each takes a plan and the five tensors of a step, and returns zero on success.
// The compiler is given LANES and REGISTERS, the width and the number of the machine's vector registers.
#include "depthwise.h"
#include "direct.h"
#include "few_tokens.h"
#include "one_token.h"
#include "pool.h"
#include "tiled.h"

#define TENSORS const float *x, const float *scale, const float *bias, const float *residual, float *y
#define OPERANDS ((Operands){x, scale, bias, residual, y})

int run_layer(const Layer* layer, TENSORS) {
  i64 units = layer->row_tiles * layer->line_tiles * layer->groups * layer->chunks;
  return run_job(run_tiles, units, layer->grain, layer, OPERANDS);
}

int run_one_token(const OneToken* layer, TENSORS) {
  return run_job(run_bands, layer->bands, layer->grain, layer, OPERANDS);
}

int run_few_tokens(const FewTokens* layer, TENSORS, const char* matrix, const float* row_scales) {
  const FewTokensCall call = {layer, layer->planes ? layer->planes : matrix, row_scales};
  return run_job(run_few_tokens_bands, (layer->rows + LANES - 1) / LANES, layer->grain, &call, OPERANDS);
}

int run_depthwise(const ChannelsLast* layer, TENSORS) {
  return run_job(run_depthwise_rows, layer->batch * layer->output_height, layer->grain, layer, OPERANDS);
}

int run_direct(const ChannelsLast* layer, TENSORS) {
  i64 tiles = (positions_of(layer) + POSITIONS - 1) / POSITIONS;
  return run_job(run_direct_tiles, tiles, layer->grain, layer, OPERANDS);
}

int run_pool(const Pool* pool, TENSORS) {
  return run_job(run_pool_rows, pool->planes * pool->pooled_height, pool->grain, pool, OPERANDS);
}

// A call of any library's entry. On x86-64 and Arm a function ignores the arguments that it does not take.
typedef struct {
  int (*entry)(void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*);
  void* arguments[12];
} RecordedCall;

int run_calls(const RecordedCall* calls, i64 count) {
  for (i64 i = 0; i < count; i++) {
    void* const* a = calls[i].arguments;
    if (calls[i].entry(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10], a[11])) return 1;
  }
  return 0;
}
