// Work runs on PyTorch's own threads, each with scratch memory that it keeps between calls.
#pragma once

#include <pthread.h>
#include <stdlib.h>

#include "layer.h"

typedef void (*Work)(i64 begin, i64 end, void* job);
typedef int32_t (*ParallelFor)(i64 begin, i64 end, i64 grain, Work work, void* job);

typedef struct {
  const void* plan;
  Operands operands;
  bool failed;
} Job;

static ParallelFor parallel_for;
static pthread_key_t scratch_key;

// `torch_parallel_for` is that function of PyTorch's stable C interface. Returns zero on success.
int initialize(ParallelFor torch_parallel_for) {
  parallel_for = torch_parallel_for;
  return pthread_key_create(&scratch_key, free);
}

// Returns zero on success.
static int run_job(Work work, i64 count, i64 grain, const void* plan, Operands operands) {
  Job job = {plan, operands, false};
  if (count <= grain)
    work(0, count, &job);
  else if (parallel_for(0, count, grain, work, &job))
    return 1;
  return job.failed;
}

INLINE size_t in_whole_lines(size_t bytes) { return (bytes + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE; }

// Fresh memory would cost a page fault for every 4 kB. The first line holds the size.
static char* scratch(Job* job, size_t bytes) {
  void* memory = pthread_getspecific(scratch_key);
  if (!memory || *(size_t*)memory < bytes) {
    void* grown;
    if (posix_memalign(&grown, CACHE_LINE, CACHE_LINE + bytes)) grown = NULL;
    if (!grown || pthread_setspecific(scratch_key, grown)) {
      free(grown);
      __atomic_store_n(&job->failed, true, __ATOMIC_RELAXED);
      return NULL;
    }
    free(memory);
    *(size_t*)(memory = grown) = bytes;
  }
  return (char*)memory + CACHE_LINE;
}
