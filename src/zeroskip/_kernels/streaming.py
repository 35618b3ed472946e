"""The host's half of include/streaming.cuh."""

import math

from zeroskip._formats import StoredWeight
from zeroskip._runtime.arguments import lay_out
from zeroskip._runtime.gpu import Gpu

# They take about 3 us to read, which is what two launches in a row take to start.
_HANDOVER_BYTES = 12e6
# A model with a layer of this share of L2 is taken not to fit there.
_READ_ONCE_SHARE = 1 / 16

NOT_STREAMING = lay_out(-1, False)


def streaming_bytes(weight: StoredWeight, gpu: Gpu, turn_bytes: int) -> bytes:
    """`Streaming`, where the resident blocks together read `turn_bytes` of the weight in each turn."""
    return lay_out(math.ceil(_HANDOVER_BYTES / turn_bytes), weight.nbytes >= _READ_ONCE_SHARE * gpu.l2_bytes)
