"""The tasks at each scale: about a minute of one core, or a few minutes of a GPU."""

from dataclasses import replace

from ..task import Task
from .diffusion import Diffusion
from .encoder import Encoder
from .gpt import Gpt
from .lora import Lora
from .resnet import ResNet
from .vit import Vit

GPT = Gpt(
    name="gpt", steps=800, batch=16, first_rate=2**-8, context=64, width=128, depth=5, heads=4, held_out_tokens=2**15
)
ENCODER = Encoder(name="encoder", steps=256, batch=16, first_rate=2**-13)
RESNET = ResNet(
    name="resnet",
    steps=248,
    batch=32,
    optimizer="momentum",
    weight_decay=5e-4,
    clip=None,
    first_rate=2**-8,
    images=2000,
    side=64,
)
VIT = Vit(name="vit", steps=1000, batch=64, first_rate=2**-10, images=5000, patch=8, width=128, depth=4, heads=4)
LORA = Lora(name="lora", steps=240, batch=4, first_rate=2**-8, held_out=True, context=32, held_out_tokens=2**12)
DIFFUSION = Diffusion(
    name="diffusion", steps=600, batch=16, first_rate=2**-6, held_out=True, images=5000, widths=(16, 32, 64)
)

GPT_11M = replace(
    GPT, steps=2000, batch=64, first_rate=2**-9, context=256, width=384, depth=6, heads=6, held_out_tokens=2**18
)

SCALES: dict[str, list[Task]] = {
    "cpu": [GPT, ENCODER, RESNET, VIT, LORA, DIFFUSION],
    "gpu": [
        GPT_11M,
        replace(
            GPT_11M, name="gpt-85m", steps=1000, batch=32, first_rate=2**-11, context=512, width=768, depth=12, heads=12
        ),
        replace(ENCODER, steps=648, batch=32),
        replace(RESNET, steps=624, batch=64, images=5000, side=224),
        replace(VIT, steps=2500, batch=256, images=50000, patch=4, width=256, depth=6),
        replace(LORA, steps=1000, batch=16, context=128, held_out_tokens=2**15),
        replace(DIFFUSION, steps=2000, batch=64, first_rate=2**-9, images=50000, widths=(64, 128, 256)),
    ],
}
