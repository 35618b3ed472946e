"""What lies between a transformer's layers: a norm or a gate, and the rounding of its result."""

from collections.abc import Callable

from zeroskip._kernels.tokenwise.cpu import prepare_on_cpu
from zeroskip._kernels.tokenwise.gpu import prepare_on_gpu
from zeroskip._kernels.tokenwise.rows import Rows


def prepare_tokenwise(rows: Rows) -> Callable[..., object] | None:
    """None where no kernel can serve.

    It takes the addresses of x, other, gain, bias, the input scales, y, rounded y and the tokens' scales,
    with 0 for one that is absent.
    """
    return prepare_on_cpu(rows) if rows.device.type == "cpu" else prepare_on_gpu(rows)
