"""What `prune` holds must go when it ends, without the cycle collector: on a GPU the next step needs it."""

import weakref

import pytest
import torch
from pruning_models import cnn, images

import zeroskip as zs

pytestmark = pytest.mark.usefixtures("no_cycle_collector")


def watch_activations(model):
    made = []
    for module in model.modules():
        module.register_forward_hook(lambda _module, _inputs, output: made.append(weakref.ref(output)))
    return made


def alive(references):
    assert references
    return sum(reference() is not None for reference in references)


@pytest.mark.parametrize("options", [{}, {"budget": True}, {"method": "activation"}])
def test_no_activation_outlives_prune(options):
    model = cnn()
    made = watch_activations(model)
    zs.prune(model, "unstructured", 0.5, calibration=[images(8), images(8)], **options)
    assert alive(made) == 0


@pytest.mark.parametrize("in_an_operation", [False, True])
@pytest.mark.parametrize(
    ("raised", "reported"),
    [(torch.OutOfMemoryError, torch.OutOfMemoryError), (RuntimeError, zs.ZeroskipError)],
)
def test_no_activation_outlives_a_failure(raised, reported, in_an_operation):
    def fail(_tensor):
        raise raised

    def hook(_module, inputs):
        if in_an_operation:
            torch.overrides.handle_torch_function(fail, inputs, *inputs)
        fail(*inputs)

    model = cnn()
    made = watch_activations(model)
    model[2].conv2.register_forward_pre_hook(hook)
    with pytest.raises(reported):
        zs.prune(model, "2:4", calibration=images(8))
    assert alive(made) == 0


def test_an_error_that_is_its_own_cause_is_reported():
    def hook(_module, _inputs):
        error = RuntimeError("its own cause")
        raise error from error

    model = cnn()
    model[2].register_forward_pre_hook(hook)
    with pytest.raises(zs.ZeroskipError, match="its own cause"):
        zs.prune(model, "2:4", calibration=images(8))
