"""The backbones that carjax knows by name, and where their weights are published."""

from dataclasses import dataclass
from functools import partial

from carjax.models.backbone import Backbone
from carjax.models.families import clip  # noqa: F401 (importing a family registers it)
from carjax.models.families.architecture import Architecture
from carjax.models.families.convnext import ConvNeXt
from carjax.models.families.densenet import DenseNet
from carjax.models.families.dinov2 import Dinov2
from carjax.models.families.efficientnet import EfficientNet, MobileNetV3
from carjax.models.families.googlenet import GoogLeNet
from carjax.models.families.inception import InceptionResNetV2, InceptionV4
from carjax.models.families.mobilenet import MobileNet
from carjax.models.families.plain import AlexNet, OverFeat, Vgg16
from carjax.models.families.resnet import ResNet
from carjax.models.families.siglip import Siglip
from carjax.models.families.vit import TimmVit

Normalization = tuple[tuple[float, ...], tuple[float, ...]]
IMAGENET: Normalization = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
CENTERED: Normalization = ((0.5,) * 3, (0.5,) * 3)
# These are for trying the pipeline, and are meant to stay untrained.
TOYS = ("tiny", "tiny_vit")


@dataclass(frozen=True)
class Entry:
    backbone: Backbone
    hub_id: str | None
    license: str | None


BACKBONES: dict[str, Entry] = {}


def register_backbone(
    name: str,
    architecture: Architecture,
    hub_id: str | None = None,
    license: str | None = None,
    image_size: int = 224,
    normalization: Normalization = IMAGENET,
) -> None:
    """Adds a backbone under `name`, which also loads any timm checkpoint of that architecture."""
    backbone = Backbone(name, architecture, image_size, *normalization, "bilinear")
    BACKBONES[name] = Entry(backbone, hub_id, license)


def _register_published(
    name: str, architecture: Architecture, hub_id: str, size: int = 224
) -> None:
    centered = isinstance(
        architecture, Siglip | TimmVit | InceptionV4 | InceptionResNetV2 | MobileNet
    )
    register_backbone(
        name, architecture, hub_id, "Apache-2.0", size, CENTERED if centered else IMAGENET
    )


def _register_transformers() -> None:
    base = partial(Siglip, second_generation=True)
    large = partial(base, 1024, 4096, 24, 16)
    for kind, make, sizes in (("base", base, (224, 384, 512)), ("large", large, (256, 384))):
        for size in sizes:
            hub_id = f"google/siglip2-{kind}-patch16-{size}"
            _register_published(f"siglip2_{kind}_{size}", make(image_size=size), hub_id, size)
    so400m = base(1152, 4304, 27, 16, image_size=384, patch_size=14)
    _register_published("siglip2_so400m_384", so400m, "google/siglip2-so400m-patch14-384", 384)
    for kind, width, depth in (("small", 384, 12), ("base", 768, 12), ("large", 1024, 24)):
        architecture = Dinov2(width, 4, depth, width // 64, image_size=518)
        _register_published(f"dinov2_{kind}", architecture, f"facebook/dinov2-{kind}")
    for kind, tag in (("tiny", "augreg"), ("small", "augreg"), ("base", "augreg2")):
        name = f"vit_{kind}_patch16_224"
        _register_published(name, TimmVit.of_size(kind), f"timm/{name}.{tag}_in21k_ft_in1k")


def _register_convnets() -> None:
    for layers, depths, bottleneck in (
        (18, (2, 2, 2, 2), False),
        (34, (3, 4, 6, 3), False),
        (50, (3, 4, 6, 3), True),
        (101, (3, 4, 23, 3), True),
        (152, (3, 8, 36, 3), True),
    ):
        _register_published(
            f"resnet{layers}", ResNet(depths, bottleneck), f"timm/resnet{layers}.a1_in1k"
        )
    for kind, depth, width in (("tiny", 9, 96), ("small", 27, 96), ("base", 27, 128)):
        hub_id = f"timm/convnext_{kind}.fb_in22k_ft_in1k"
        _register_published(f"convnext_{kind}", ConvNeXt((3, 3, depth, 3), width), hub_id)
    _register_published("densenet121", DenseNet((6, 12, 24, 16), 32), "timm/densenet121.ra_in1k")
    _register_published("densenet161", DenseNet((6, 12, 36, 24), 48), "timm/densenet161.tv_in1k")
    _register_published("inception_v4", InceptionV4(), "timm/inception_v4.tf_in1k", 299)
    _register_published(
        "inception_resnet_v2", InceptionResNetV2(), "timm/inception_resnet_v2.tf_in1k", 299
    )
    _register_published("mobilenetv1_100", MobileNet(), "timm/mobilenetv1_100.ra4_e3600_r224_in1k")
    for percent in (75, 50, 25):
        register_backbone(
            f"mobilenetv1_{percent:03}", MobileNet(percent / 100), normalization=CENTERED
        )
    for kind, tag in (("large", "ra_in1k"), ("small", "lamb_in1k")):
        name = f"mobilenetv3_{kind}_100"
        _register_published(name, MobileNetV3(kind == "large"), f"timm/{name}.{tag}")
    for n, tag, size in ((0, "ra", 224), (2, "ra", 256), (4, "ra2", 320)):
        name = f"efficientnet_b{n}"
        _register_published(name, EfficientNet.of_size(n), f"timm/{name}.{tag}_in1k", size)
    register_backbone("vgg16", Vgg16(), "timm/vgg16.tv_in1k", "BSD-3-Clause")
    register_backbone("googlenet", GoogLeNet(), normalization=CENTERED)
    register_backbone("alexnet", AlexNet())
    register_backbone("overfeat", OverFeat(), image_size=231)


_register_transformers()
_register_convnets()
register_backbone("tiny", ResNet((1, 1), False, width=16), image_size=32, normalization=CENTERED)
register_backbone("tiny_vit", Siglip(32, 64, 2, 2, 32, 8), image_size=32, normalization=CENTERED)
