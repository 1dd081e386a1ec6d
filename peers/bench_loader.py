"""Times an epoch of PyTorch's DataLoader on the data of examples/sequences, and prints a JSON line.

python bench_loader.py STRINGS WORKERS
"""

import json
import random
import sys
import time

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

TOKENS = bytes.maketrans(b"ACGT", bytes([1, 2, 3, 4]))
Sample = tuple[torch.Tensor, int]


class Strings(Dataset[Sample]):
    def __init__(self, count: int) -> None:
        kinds = ["AACGTT", "ACCGGT"]
        self.strings = ["".join(random.choices(kinds[i % 2], k=random.randint(8, 40))) for i in range(count)]

    def __len__(self) -> int:
        return len(self.strings)

    def __getitem__(self, index: int) -> Sample:
        tokens = np.frombuffer(self.strings[index].encode().translate(TOKENS), np.uint8)
        return torch.from_numpy(tokens.astype(np.int32)), index % 2


def collate(samples: list[Sample]) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    sequences = [sequence for sequence, _ in samples]
    lengths, kinds = [len(sequence) for sequence in sequences], [kind for _, kind in samples]
    return pad_sequence(sequences, batch_first=True), torch.tensor(lengths), torch.tensor(kinds)


if __name__ == "__main__":
    count, workers = map(int, sys.argv[1:])
    loader = DataLoader(Strings(count), 2600, shuffle=True, num_workers=workers, collate_fn=collate)
    start = time.perf_counter()
    strings = sum(len(kinds) for _, _, kinds in loader)
    print(json.dumps({"strings_per_s": round(strings / (time.perf_counter() - start))}))
