"""Images from a folder as people keep one: nested, of every colour mode, among other files."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from zeroskip._cli.inputs.samples import Arrays, Samples, shuffled
from zeroskip._errors import ZeroskipError
from zeroskip._extras import require
from zeroskip._progress import track

_SUFFIX = re.compile(r"\.(avif|bmp|gif|jfif|jpe|jpe?g|pgm|png|ppm|tiff?|webp)", re.IGNORECASE)


class Images(NamedTuple):
    """The defaults are ImageNet's usual preprocessing."""

    shape: tuple[int, ...]
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    crop: float = 0.875
    """How much of the shorter side is kept."""
    bicubic: bool = False

    def random(self, batch: int) -> Tensor:
        return torch.randn(batch, *self.shape)

    def read(self, path: Path, most: int) -> Samples:
        if path.suffix.lower() == ".npy":
            return Arrays(self.shape).read(path, most)
        if not path.is_dir():
            raise ZeroskipError(
                f"{path} is not a folder. This model takes a folder of images, or a .npy file."
            )
        if len(self.shape) != 3 or self.shape[0] not in (1, 3):
            raise ZeroskipError(
                f"images have 1 or 3 channels, a height and a width, not the shape {list(self.shape)}."
            )
        files, damaged = shuffled(sorted(_image_files(path))), list[Path]()
        images = list(track(self._decode(files, most, damaged), "Reading images", min(most, len(files))))
        if not images:
            raise ZeroskipError(
                f"{path} holds no image that can be read, at any depth. JPEG and PNG will do."
            )
        notes = [f"Skipped {len(damaged)} images that cannot be read, such as {x}." for x in damaged[:1]]
        return Samples(self._normalised(torch.stack(images)), "images", notes)

    def _decode(self, files: list[Path], most: int, damaged: list[Path]) -> Iterator[Tensor]:
        pil, operations = require("PIL.Image"), require("PIL.ImageOps")
        # Named, since Pillow would hand a PostScript file of any suffix to another program.
        formats = sorted({kind for x, kind in pil.registered_extensions().items() if _SUFFIX.fullmatch(x)})
        for count, file in enumerate(files):
            if count - len(damaged) == most:
                return
            try:
                with pil.open(file, formats=formats) as image:
                    pixels = self._pixels(pil, operations.exif_transpose(image))
            except (OSError, ValueError, SyntaxError, pil.DecompressionBombError):
                damaged.append(file)
            else:
                yield pixels

    def _pixels(self, pil: Any, image: Any) -> Tensor:
        channels, height, width = self.shape
        if image.mode.startswith("I"):  # Pillow would clip 16 bits to white.
            image = pil.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        elif image.mode == "P":
            image = image.convert("RGBA")
        image = image.convert("RGB" if channels == 3 else "L")
        scale = min(image.width / width, image.height / height) * min(self.crop, 1)
        left, top = max(0, image.width - width * scale) / 2, max(0, image.height - height * scale) / 2
        method = pil.Resampling.BICUBIC if self.bicubic else pil.Resampling.BILINEAR
        image = image.resize((width, height), method, (left, top, image.width - left, image.height - top))
        return torch.from_numpy(np.array(image)).view(height, width, channels).permute(2, 0, 1)

    def _normalised(self, pixels: Tensor) -> Tensor:
        mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (self.mean, self.std))
        if len(mean) != self.shape[0]:
            mean, std = mean.mean(), std.mean()
        return pixels.float().div_(255).sub_(mean).div_(std)


def _image_files(root: Path) -> Iterator[Path]:
    """Follows links, but enters no folder twice."""
    seen = set()
    for folder, folders, names in os.walk(root, followlinks=True):
        real = os.path.realpath(folder)
        folders[:] = [] if real in seen else sorted(name for name in folders if not name.startswith("."))
        if real not in seen:
            seen.add(real)
            paths = (Path(folder, name) for name in names if not name.startswith("."))
            yield from (path for path in paths if _SUFFIX.fullmatch(path.suffix) and path.is_file())
