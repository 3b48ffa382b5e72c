"""Trains a small classifier on pictures of shapes that it draws itself. Needs `pip install pillow`.

python examples/train_images.py --steps 100
python examples/train_images.py --steps 300

The second run goes on from the first one's checkpoint, and ends with the very weights of a single
run. Training starts mostly on clean pictures, and turns to noisy ones at --reweight-at.
"""

import argparse
import io
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageOps
from torch import nn

import feedline

CLASSES = ["circle", "square", "triangle"]
NOISE = {"clean": 5, "noisy": 60}
SIDE, CROP = 32, 28


def draw_pictures(folder: Path) -> None:
    """Write files such as `noisy/circle/7.jpg`. A file's label is the name of its folder."""
    chance = np.random.default_rng(0)
    for source, noise in NOISE.items():
        for label in CLASSES:
            (folder / source / label).mkdir(parents=True, exist_ok=True)
            for number in range(100):
                picture = Image.new("RGB", (SIDE, SIDE))
                pen, colour = ImageDraw.Draw(picture), tuple(chance.integers(128, 256, 3))
                *centre, radius = chance.integers([13, 13, 7], [20, 20, 11]).tolist()
                sides = {"circle": 64, "square": 4, "triangle": 3}[label]
                pen.regular_polygon((*centre, radius), sides, fill=colour)
                pixels = chance.normal(np.asarray(picture), noise).clip(0, 255).astype(np.uint8)
                Image.fromarray(pixels).save(folder / source / label / f"{number}.jpg")


def augment(batch: dict, generator: np.random.Generator) -> dict:
    """Decode, crop and flip. All randomness is the generator's, which is why it resumes exactly."""
    crops = []
    for data in batch["bytes"]:
        left, top = generator.integers(SIDE - CROP + 1, size=2)
        crop = Image.open(io.BytesIO(data)).crop((left, top, left + CROP, top + CROP))
        crops.append(ImageOps.mirror(crop) if generator.random() < 0.5 else crop)
    return {
        "pixels": torch.from_numpy(np.stack(crops)).permute(0, 3, 1, 2) / 255,
        "labels": torch.tensor([CLASSES.index(label) for label in batch["label"]]),
    }


def train(loader: feedline.Loader, steps: int, reweight_at: int, checkpoint: Path) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 5, stride=2), nn.ReLU(), nn.Conv2d(16, 32, 5), nn.ReLU()),
        *(nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(32, len(CLASSES))),
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if checkpoint.exists():
        for name, state in torch.load(checkpoint).items():
            parts[name].load_state_dict(state)

    while loader.step < steps:
        if loader.step == reweight_at:
            loader.change(weights={"clean": 1, "noisy": 3})
        batch = next(loader)
        logits = model(batch["pixels"])
        nn.functional.cross_entropy(logits, batch["labels"]).backward()
        optimizer.step()
        optimizer.zero_grad()
        if loader.step % 20 == 0:
            right = (logits.argmax(1) == batch["labels"]).float().mean()
            noisy = loader.last.sources.count("noisy") / len(logits)
            print(f"step {loader.step}: {right:.0%} right, {noisy:.0%} noisy", flush=True)
    torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300, help="the step to stop before")
    parser.add_argument("--reweight-at", type=int, default=60, help="the step of the reweight")
    parser.add_argument("--workers", type=int, default=2, help="threads that decode")
    parser.add_argument("--pictures", type=Path, default=Path("checkpoints/shapes"))
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoints/images.pt"))
    args = parser.parse_args(arguments)

    if not args.pictures.exists():
        draw_pictures(args.pictures)
    args.checkpoint.parent.mkdir(parents=True, exist_ok=True)
    with feedline.load(
        {source: args.pictures / source for source in NOISE},
        weights={"clean": 3, "noisy": 1},
        batch_size=32,
        transform=augment,
        workers=args.workers,
    ) as loader:
        train(loader, args.steps, args.reweight_at, args.checkpoint)


if __name__ == "__main__":
    main()
