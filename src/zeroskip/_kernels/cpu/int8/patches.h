// A patch is the inputs of one position, in the order of the weight's columns. Padding and layouts end here.
#pragma once

#include "call.h"

typedef int8_t sixteen __attribute__((vector_size(16), aligned(1), may_alias));

#ifdef __clang__
#define SHUFFLE_BYTES(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE_BYTES(a, b, ...) __builtin_shuffle(a, b, (sixteen){__VA_ARGS__})
#endif

static void transpose_bytes(int8_t* to, i64 to_pitch, const int8_t* from, i64 from_pitch) {
  sixteen square[16], next[16];
  UNROLL for (int i = 0; i < 16; i++) square[i] = *(const sixteen*)(from + i * from_pitch);
  ROLLED for (int round = 0; round < 4; round++) {
    UNROLL for (int i = 0; i < 8; i++) {
      sixteen a = square[i], b = square[i + 8];
      next[2 * i] = SHUFFLE_BYTES(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
      next[2 * i + 1] = SHUFFLE_BYTES(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
    }
    UNROLL for (int i = 0; i < 16; i++) square[i] = next[i];
  }
  UNROLL for (int i = 0; i < 16; i++) *(sixteen*)(to + i * to_pitch) = square[i];
}

// Copies x so that its channels are adjacent. The units of work are 16 pixels, in the order of the copy.
static void stage_pixels(i64 begin, i64 end, void* context) {
  const Call* call = ((Job*)context)->plan;
  Int8Layer image = *call->layer;
  image.output_height = image.height, image.output_width = image.width;
  image.samples_run_fastest = image.x.sample == 1;
  const i64 channels = image.channels, step = image.x.channel;
  const int8_t* x = call->tensors.x;
  Position at = position_at(&image, 16 * begin);
  for (i64 first = 16 * begin; first < 16 * end; first += 16) {
    const i64 count = smaller(16, positions_of(&image) - first);
    int8_t* to = (int8_t*)call->x + first * channels;
    i64 offsets[16], channel = 0;
    bool is_adjacent = count == 16;
    for (i64 i = 0; i < count; i++, advance(&image, &at)) {
      offsets[i] = offset_of(image.x, at.sample, at.row, at.column);
      is_adjacent &= offsets[i] == offsets[0] + i;
    }
    for (; is_adjacent && channel + 16 <= channels; channel += 16)
      transpose_bytes(to + channel, channels, x + offsets[0] + channel * step, step);
    for (; channel < channels; channel++)
      for (i64 i = 0; i < count; i++) to[i * channels + channel] = x[offsets[i] + channel * step];
  }
}

INLINE size_t staged_bytes(const Int8Layer* layer) {
  return layer->x.channel == 1 || layer->channels == 1
             ? 0
             : layer->batch * layer->channels * layer->height * layer->width;
}

// Returns zero on success.
static int find_input(Call* call, int8_t* staged) {
  const Int8Layer* layer = call->layer;
  const i64 channels = layer->channels, height = layer->height, width = layer->width, batch = layer->batch;
  call->x = call->tensors.x, call->x_strides = layer->x;
  if (staged_bytes(layer)) {
    const i64 pixel = layer->x.sample == 1 ? batch * channels : channels;
    call->x = staged;
    call->x_strides = (Strides){layer->x.sample == 1 ? channels : height * width * channels, 1, width * pixel, pixel};
  }
  call->x_end = call->x + offset_of(call->x_strides, batch - 1, height - 1, width - 1) + channels;
  if (!staged_bytes(layer)) return 0;
  return share_out(stage_pixels, divided_up(batch * height * width, 16), divided_up(2048, channels), call);
}

// These two write whole vectors. What overhangs is overwritten, or meets weights of zero.
INLINE void copy_run(Input* to, const int8_t* from, i64 count, const int8_t* end) {
  i64 i = 0;
  for (const i64 whole = smaller(count, end - from - INPUTS + 1); i < whole; i += INPUTS)
    store_integers(to + i, load_inputs(from + i));
  for (; i < count; i++) to[i] = from[i] + INPUT_ZERO;
}

INLINE void pad_run(Input* to, i64 count) {
  for (i64 i = 0; i < count; i += INPUTS) store_integers(to + i, (ivec)((inputs){0} + INPUT_ZERO));
}

INLINE size_t patches_bytes(const Int8Layer* layer, i64 count) { return count * layer->pitch * sizeof(Input); }

static void fill_patches(const Call* call, i64 group, i64 first, i64 count, Input* patches) {
  const Int8Layer layer = *call->layer;  // Copies, which no store can alias.
  const Strides strides = call->x_strides;
  const i64 channels = layer.channels / layer.groups, taps = layer.filter_width;
  const int8_t *x = call->x + group * channels, *end = call->x_end;
  const bool taps_are_adjacent = taps == 1 || layer.dilation_x * strides.column == channels;
  Position at = position_at(&layer, first);
  for (i64 p = 0; p < count; p++, advance(&layer, &at)) {
    const i64 left = at.column * layer.stride_x - layer.padding_x;
    const bool is_one_run = taps_are_adjacent && left >= 0 && left + (taps - 1) * layer.dilation_x < layer.width;
    const i64 runs = is_one_run ? 1 : taps, length = is_one_run ? taps * channels : channels;
    Input* to = patches + p * layer.pitch;
    for (i64 r = 0, row = at.row * layer.stride_y - layer.padding_y; r < layer.filter_height;
         r++, row += layer.dilation_y) {
      for (i64 s = 0, column = left; s < runs; s++, column += layer.dilation_x, to += length) {
        if ((uint64_t)row < (uint64_t)layer.height && (uint64_t)column < (uint64_t)layer.width)
          copy_run(to, x + offset_of(strides, at.sample, row, column), length, end);
        else
          pad_run(to, length);
      }
    }
  }
}
