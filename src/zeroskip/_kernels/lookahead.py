"""The host's half of include/lookahead.cuh."""

import math

from zeroskip._runtime.arguments import lay_out

SWITCHES = {"prefetched": 0.0, "handover": 12e6, "evicts": 0}

NO_LOOKAHEAD = lay_out(0, 0, 2**30, 0)


def lookahead_bytes(resident_blocks: int, turn_bytes: float) -> bytes:
    """`Lookahead` for a kernel whose blocks read this much of the weight in each turn of their loop."""
    at_once = resident_blocks * turn_bytes
    handover = math.ceil(SWITCHES["handover"] / at_once) if SWITCHES["handover"] else 2**30
    return lay_out(
        resident_blocks, round(SWITCHES["prefetched"] / at_once), handover, int(SWITCHES["evicts"])
    )
