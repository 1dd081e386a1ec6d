"""Times the image folder and the tar stream beside torchvision's and WebDataset's, and a stream's resume.

python peers/bench_images.py target/release/loaders [WORKERS]
"""

import io
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import webdataset
from PIL import Image
from torchvision import datasets, transforms

PICTURES = 2048
BATCH_SIZE = 32


def photograph(rng: np.random.Generator) -> bytes:
    """Noise at several scales, with the size and about the bytes of an ImageNet picture."""
    size = (500, 375)
    layers = [Image.fromarray(rng.integers(0, 256, (side, side, 3), np.uint8)).resize(size) for side in (4, 30, 250)]
    file = io.BytesIO()
    Image.fromarray(np.mean(np.array(layers), axis=0).astype(np.uint8)).save(file, "JPEG", quality=93)
    return file.getvalue()


def write_data(root: Path) -> None:
    rng = np.random.default_rng(0)
    pictures = [photograph(rng) for _ in range(64)]
    print(f"{PICTURES} JPEGs of {statistics.mean(map(len, pictures)) / 1000:.0f} kB")
    (root / "tars").mkdir()
    with webdataset.ShardWriter(f"{root}/tars/%d.tar", maxcount=PICTURES // 8, verbose=0) as writer:
        for index in range(PICTURES):
            path = root / "images" / str(index % 8) / f"{index}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(pictures[index % 64])
            writer.write({"__key__": str(index), "jpg": pictures[index % 64], "cls": index % 8})
    with open(root / "lines.txt", "w") as lines:
        lines.writelines(f"line {index}\n" for index in range(11_000_000))


def samples_a_second(loader: Iterable[Any]) -> float:
    """The median of three epochs, after one to warm up."""
    rates = []
    for _ in range(4):
        start = time.perf_counter()
        rates.append(sum(len(labels) for _, labels in loader) / (time.perf_counter() - start))
    return statistics.median(rates[1:])


def compare(program: str, workers: int, root: Path) -> None:
    normalize = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), transforms.ToTensor(), normalize]
    transform = transforms.Compose(steps)

    def ours(kind: str, path: str) -> float:
        return float(subprocess.check_output([program, kind, str(root / path), str(workers)]))

    def loader(dataset: Any, shuffle: bool = False) -> Any:
        return torch.utils.data.DataLoader(dataset, BATCH_SIZE, shuffle, num_workers=workers, persistent_workers=True)

    def stream(decode: Callable[[bytes], Any]) -> Any:
        shards = webdataset.WebDataset(sorted(map(str, root.glob("tars/*"))), shardshuffle=8)
        return loader(shards.shuffle(500 // workers).to_tuple("jpg", "cls").map_tuple(decode, int))

    for kind, path, peer in [
        ("images", "images", loader(datasets.ImageFolder(root / "images", transform), shuffle=True)),
        ("tars", "tars", stream(lambda file: transform(Image.open(io.BytesIO(file)).convert("RGB")))),
        ("raw", "tars", stream(len)),
    ]:
        theirs, own = samples_a_second(peer), ours(kind, path)
        print(f"{kind}: Nilas {own:.0f}, the peer {theirs:.0f} samples a second: {own / theirs:.2f} times")
    print(f"resume at sample 10,000,000: {ours('resume', 'lines.txt') * 1000:.1f} ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write_data(Path(folder))
        compare(sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 2, Path(folder))
