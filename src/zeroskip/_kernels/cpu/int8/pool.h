// A max pool over bytes whose channels are adjacent. Rounding keeps the order of numbers, so it may come first.
#pragma once

#include "call.h"

// The layer's filter is the window. The units of work are the rows of the output.
static void run_byte_pool_rows(i64 begin, i64 end, void* context) {
  const Call* call = ((Job*)context)->plan;
  const Int8Layer layer = *call->layer;
  for (i64 unit = begin; unit < end; unit++) {
    const i64 sample = unit / layer.output_height, row = unit % layer.output_height;
    const i64 top = row * layer.stride_y - layer.padding_y, bottom = smaller(top + layer.filter_height, layer.height);
    for (i64 column = 0; column < layer.output_width; column++) {
      const i64 left = column * layer.stride_x - layer.padding_x,
                right = smaller(left + layer.filter_width, layer.width);
      int8_t* y = (int8_t*)call->tensors.y + offset_of(layer.y, sample, row, column);
      for (i64 channel = 0; channel < layer.channels; channel += VECTOR_BYTES) {  // x has a vector to spare.
        bytes best = (bytes){0} + INT8_MIN;
        for (i64 r = larger(top, 0); r < bottom; r++) {
          for (i64 s = larger(left, 0); s < right; s++) {
            bytes x = (bytes)load_integers((const int8_t*)call->tensors.x + offset_of(layer.x, sample, r, s) + channel);
            best ^= (best ^ x) & (x > best);
          }
        }
        const i64 count = smaller(VECTOR_BYTES, layer.channels - channel);
        if (count == VECTOR_BYTES && layer.y.channel == 1)
          store_integers(y + channel, (ivec)best);
        else
          for (i64 i = 0; i < count; i++) y[(channel + i) * layer.y.channel] = best[i];
      }
    }
  }
}
