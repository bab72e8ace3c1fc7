"""Image classifiers."""

from functools import partial

import torch
import transformers as hf
from torch import nn
from torchvision import models

from .case import BATCH, Case, Feed, encoder_sizes, fields, plain


def images(batch: int, height: int, width: int) -> Feed:
    """Noise with a colour cast per image, so that pooling keeps the images apart."""
    return {"pixel_values": torch.randn(batch, 3, height, width) + torch.randn(batch, 3, 1, 1)}


def vit(full: bool) -> Case:
    """Vision transformer classifier, fixed image size (full: ViT-B/16)."""
    side, patch, labels, *sizes = (
        (224, 16, 1000, 768, 3072, 12, 12) if full else (48, 8, 37, 64, 160, 2, 4)
    )
    config = hf.ViTConfig(
        image_size=side, patch_size=patch, num_labels=labels, **encoder_sizes(*sizes)
    )
    model, feed = hf.ViTForImageClassification(config), partial(images, height=side, width=side)
    sets = [(1,), (3,), (5,)]
    return Case(
        model, fields("logits"), {"pixel_values": BATCH}, {"logits": BATCH}, feed, (2,), sets
    )


def convnet(model: nn.Module, side: int) -> Case:
    """An image classifier with dynamic batch, height and width."""
    # Folding batch norms into bias-free convolutions that share an input, onnxscript 0.5
    # gives both the same bias. With a bias of their own the folded graph is correct.
    for conv in model.modules():
        if isinstance(conv, nn.Conv2d) and conv.bias is None:
            conv.bias = nn.Parameter(torch.zeros(conv.out_channels))
    inputs = {"pixel_values": "batch _ height width"}
    sets = [(1, side, side), (3, side + 11, side - 7), (2, side - 15, side + 33)]
    return Case(model, plain, inputs, {"logits": BATCH}, images, (4, side + 32, side + 64), sets)


def resnet(full: bool) -> Case:
    """ResNet with bottleneck blocks (full: ResNet-50)."""
    if full:
        return convnet(models.resnet50(), 224)
    block = models.resnet.Bottleneck
    model = models.ResNet(block, [2, 1, 1, 1], width_per_group=16)
    model.layer3, model.layer4, model.fc = nn.Identity(), nn.Identity(), nn.Linear(512, 37)
    return convnet(model, 64)


def mobilenet(full: bool) -> Case:
    """MobileNetV3 (full: large)."""
    if full:
        return convnet(models.mobilenet_v3_large(), 224)
    block = partial(models.mobilenetv3.InvertedResidualConfig, dilation=1, width_mult=1)
    blocks = [  # channels in, kernel, expanded, out, squeeze-excite, activation, stride
        block(16, 3, 16, 16, False, "RE", 1),
        block(16, 3, 72, 24, False, "RE", 2),
        block(24, 5, 96, 40, True, "HS", 2),
        block(40, 5, 120, 40, True, "HS", 1),
    ]
    return convnet(models.MobileNetV3(blocks, 96, num_classes=37), 64)
