"""Real vision architectures, small: every eligible layer is packed, and the results are the dense model's."""

import pytest
from model_cases import assert_same, check_round_trip, dictate_times, images, layers_of, pruned, tuned_for
from torch import nn

import zeroskip as zs

timm = pytest.importorskip("timm")
torchvision = pytest.importorskip("torchvision")


models, LAST = torchvision.models, "channels_last"


def regnet():
    config = timm.models.regnet.RegNetCfg(
        depth=6, w0=16, wa=16, wm=1.7, group_size=16, se_ratio=0.25, stem_width=16
    )
    return timm.models.RegNet(config, num_classes=16)


def vgg():
    model = models.VGG(models.vgg.make_layers([16, "M", 16, 32, "M"], batch_norm=True), init_weights=False)
    model.classifier = nn.Sequential(nn.Linear(32 * 49, 32), nn.ReLU(True), nn.Dropout(), nn.Linear(32, 16))
    return model


def convnext():
    blocks = [models.convnext.CNBlockConfig(16, 32, 1), models.convnext.CNBlockConfig(32, None, 1)]
    return models.ConvNeXt(blocks, 0.1, layer_scale=0.5, num_classes=16)


def torchvision_vit():
    model = models.VisionTransformer(32, 8, 1, 2, 32, 64, num_classes=16)
    nn.init.normal_(model.heads.head.weight)
    return model


VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 2, "num_classes": 16}

# Each with a layer, and what must be fused into it.
VISION = {
    "resnet": (
        lambda: timm.models.ResNet(timm.models.resnet.Bottleneck, [1, 1, 1, 1], 16, channels=(16,) * 4),
        "layer2.0.conv3",
        ("batch_norm", "residual", "relu"),
    ),
    "vgg": (vgg, "features.0", ("batch_norm", "relu", "max_pool")),
    "densenet": (
        lambda: models.DenseNet(16, (2, 2), 16, 2, num_classes=16),
        "features.denseblock1.denselayer2.conv1",
        ("batch_norm", "relu"),
    ),
    "timm densenet": (
        lambda: timm.models.DenseNet(16, (2, 2), 16, bn_size=2),
        "features.denseblock1.denselayer2.conv1",
        ("batch_norm", "relu"),
    ),
    "regnet": (regnet, "s2.b1.conv3.conv", ("batch_norm", "residual", "relu")),
    "mobilenet": (
        lambda: models.MobileNetV2(16, 0.25, [[1, 64, 1, 1], [2, 64, 2, 2]]),
        "features.3.conv.2",
        ("batch_norm", "residual"),
    ),
    "convnext": (convnext, "features.1.0.block.3", ("gelu",)),
    "timm convnext": (
        lambda: timm.models.ConvNeXt(num_classes=16, depths=(1,) * 4, dims=(16,) * 4, ls_init_value=0.5),
        "stages.0.blocks.0.mlp.fc1",
        ("gelu",),
    ),
    "vit": (lambda: timm.models.VisionTransformer(**VIT), "blocks.1.mlp.fc2", ("residual",)),
    "torchvision vit": (torchvision_vit, "encoder.layers.encoder_layer_0.mlp.0", ("gelu",)),
    "beit": (lambda: timm.models.Beit(**VIT), "blocks.1.mlp.fc1", ("gelu",)),
}


@pytest.mark.parametrize("name", VISION)
def test_vision_models(name):
    build, layer, fused = VISION[name]
    model, x = pruned(build()), images(2, 32)
    fast = zs.accelerate(model, x, goal="memory", compile=False)
    assert layers_of(fast)[layer].fused == fused
    assert all(each.packed for each in zs.explain(fast).layers if each.sparsity > 0.3)
    assert_same(fast, model, images(2, 32))


@pytest.mark.parametrize("name", ["densenet", "regnet", "convnext"])
def test_feature_major(name):
    model = pruned(VISION[name][0]())
    assert_same(tuned_for(model, "feature_major"), model, images(2, 32))


@pytest.mark.parametrize(("activation", "name"), [(nn.ReLU6, "relu6"), (nn.Hardswish, "hardswish")])
def test_a_cpu_fuses_a_mobile_block_and_follows_edits(monkeypatch, activation, name):
    dictate_times(
        monkeypatch, lambda operation, *_: 1 + (operation.kernel != "cpu") + (operation.layout != LAST)
    )
    layers = [nn.Conv2d(3, 24, 1), nn.Conv2d(24, 24, 3, groups=24), nn.Conv2d(24, 24, 1)]
    model = nn.Sequential(*(nn.Sequential(each, nn.BatchNorm2d(24), activation(True)) for each in layers))
    model, x = pruned(model.append(nn.Hardtanh(0, 5)), "2:4"), 20 * images()
    fast = zs.accelerate(model, x, compile=False)
    assert {each.fused for each in zs.explain(fast).layers} == {("batch_norm", name)}
    assert (layers_of(fast)["1.0"].kernel, layers_of(fast)["1.0"].layout) == ("cpu", LAST)
    assert_same(fast, model, x)
    for each in (fast, model):
        each.state_dict()["1.0.weight"].mul_(-2), each[1][1].running_mean.add_(1)
    assert_same(fast, model, x)


def test_explain_drops_what_only_a_cpu_fuses_after_a_move(monkeypatch):
    dictate_times(monkeypatch, lambda operation, *_: 1 + (operation.kernel != "dense"))
    layers = [nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8), nn.ReLU6(), nn.Linear(12, 8), nn.Hardswish()]
    fast = zs.accelerate(pruned(nn.Sequential(*layers), "2:4"), images(), compile=False)
    assert [each.fused for each in zs.explain(fast).layers] == [("batch_norm", "relu6"), ()]
    assert [each.fused for each in zs.explain(fast.to("meta")).layers] == [("batch_norm",), ()]


def test_a_round_trip(tmp_path):
    check_round_trip(vgg, pruned(vgg()), images(2, 32), tmp_path / "model")


@pytest.mark.gpu
@pytest.mark.parametrize("name", VISION)
def test_vision_models_on_the_gpu(name):
    model, x = pruned(VISION[name][0](), "vector:32").cuda().half(), images(8, 32).cuda().half()
    fast = zs.accelerate(model, x, goal="memory", cuda_graph=True, compile=name in ("densenet", "regnet"))
    assert not zs.explain(fast).notes
    for batch in (8, 8, 8, 3):
        assert_same(fast, model, x[:batch], 2e-2)
