"""Real models, cut down, with random weights and live BatchNorm statistics."""

import torch
from torch import nn


class Hidden(nn.Module):
    """A transformers model that takes and returns a tensor."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x, return_dict=False)[0]


def _timm(name, **options):
    import timm

    return timm.create_model(name, num_classes=10, **options)


def _nfnet():
    from timm.models import nfnet

    config = nfnet._dm_nfnet_cfg(depths=(1, 1, 1, 1), channels=(256, 256, 256, 256))
    return nfnet.NormFreeNet(config, num_classes=10)


def _resnetv2():
    from functools import partial

    from timm.layers import StdConv2dSame
    from timm.models.resnetv2 import ResNetV2

    conv = partial(StdConv2dSame, eps=1e-8)
    return ResNetV2((1, 1, 1), num_classes=10, stem_type="same", preact=False, conv_layer=conv)


def _pools():
    from timm.layers.pool2d_same import AvgPool2dSame, MaxPool2dSame

    return nn.Sequential(
        nn.Conv2d(3, 4, 1),
        MaxPool2dSame(3, 2),
        AvgPool2dSame(3, 2),
        AvgPool2dSame(2, 2, count_include_pad=False),
    )


def from_transformers(stem, **options):
    import transformers

    config = getattr(transformers, f"{stem}Config")(**options)
    return Hidden(getattr(transformers, f"{stem}Model")(config))


def _efficientnet_pytorch(image_size):
    from efficientnet_pytorch import EfficientNet

    model = EfficientNet.from_name(
        "efficientnet-b0", image_size=image_size, depth_coefficient=0.25, width_coefficient=0.5
    )
    model.set_swish(memory_efficient=False)
    return model


def _monai():
    from monai.networks.nets import EfficientNetBN

    model = EfficientNetBN("efficientnet-b0", pretrained=False, num_classes=10)
    model.set_swish(memory_efficient=False)
    return model


BUILDERS = {
    "tf_efficientnet_b0": lambda: _timm("tf_efficientnet_b0"),
    "tf_efficientnet_lite0": lambda: _timm("tf_efficientnet_lite0"),
    "tf_mobilenetv3_small_100": lambda: _timm("tf_mobilenetv3_small_100"),
    "tf_mixnet_s": lambda: _timm("tf_mixnet_s"),
    "tf_efficientnet_cc_b0_4e": lambda: _timm("tf_efficientnet_cc_b0_4e"),
    "dm_nfnet_f0": _nfnet,
    "resnetv2_same": _resnetv2,
    "timm_pools": _pools,
    "mobilenet_v1": lambda: from_transformers("MobileNetV1", depth_multiplier=0.25),
    "mobilenet_v2": lambda: from_transformers("MobileNetV2", depth_multiplier=0.35),
    "hf_efficientnet": lambda: from_transformers(
        "EfficientNet", width_coefficient=0.5, depth_coefficient=0.25, hidden_dim=640
    ),
    "efficientnet_pytorch_dynamic": lambda: _efficientnet_pytorch(None),
    "efficientnet_pytorch_static": lambda: _efficientnet_pytorch(64),
    "monai": _monai,
    "bit": lambda: from_transformers(
        "Bit",
        global_padding="SAME",
        depths=[1, 1],
        hidden_sizes=[128, 128],
        embedding_dynamic_padding=True,
        layer_type="bottleneck",
    ),
}


def enliven(model, size=(4, 3, 64, 64)):
    """With fresh weights a deep net's output fades, and then any padding would pass."""
    for module in model.modules():
        if isinstance(module, nn.modules.conv._ConvNd):
            nn.init.kaiming_normal_(module.weight)
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.momentum = 1.0
            nn.init.uniform_(module.weight, 0.5, 1.5)
    for name, parameter in model.named_parameters():
        if "gain" in name:  # NFNet starts with its residual branches switched off
            nn.init.ones_(parameter)
    with torch.no_grad():
        model.train()(torch.randn(size))
    return model.eval()


def build(name):
    torch.manual_seed(0)
    return enliven(BUILDERS[name]())


def with_twin(name):
    """A timm model, and the same weights in a network with ordinary symmetric padding."""
    torch.manual_seed(0)
    model, twin = enliven(_timm(name), (4, 3, 224, 224)), _timm(name, pad_type="").eval()
    twin.load_state_dict(model.state_dict())
    return model, twin
