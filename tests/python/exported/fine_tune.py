"""Fine-tunes two pretrained models in the current folder, and compares their losses with Lightning's."""

import csv
import random
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import lightning as L
import nilas
import timm
import torch
import transformers
from PIL import Image
from program import command, logged, run
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

STEPS = 20


class Task(L.LightningModule):
    def __init__(self, model: nn.Module, loss: Callable, lr: float) -> None:
        super().__init__()
        self.model, self.loss, self.lr, self.losses = model.train(), loss, lr, []

    def training_step(self, batch):
        loss = self.loss(batch)
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.lr)


def compare(name: str, task: Task, loader: DataLoader, *settings: str) -> None:
    """Kills a fit and resumes it, and then trains the same model under Lightning."""
    arguments = f"fit {name}.pt2 --data {name}-data --output {name}.safetensors"
    settings += (f"lr={task.lr}", f"batch_size={loader.batch_size}", "shuffle=false", f"trainer.max_steps={STEPS}")
    settings += (f"trainer.run_dir={name}", "trainer.resume_interval=1")
    with subprocess.Popen(command(arguments, *settings), stderr=subprocess.DEVNULL) as job:
        while job.poll() is None and not any(Path(name).glob("checkpoints/resume/*.ckpt")):
            time.sleep(0.01)
        job.kill()
    assert job.returncode == -9 and "Resuming" in run(arguments, *settings)
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    L.Trainer(accelerator="cpu", max_steps=STEPS, **quiet).fit(task, loader)
    found, expected = torch.tensor(logged(name, "loss")), torch.tensor(task.losses)
    print(f"{name}: {STEPS} losses are within {(found - expected).abs().max():.1e} of Lightning's")
    assert_close(found, expected, rtol=0, atol=1e-3)
    task.model.load_state_dict(load_file(f"{name}.safetensors"), strict=True)


def pictures() -> None:
    for number in range(48):
        folder = Path(f"resnet-data/{number % 3}")
        folder.mkdir(parents=True, exist_ok=True)
        pattern = torch.rand(2 << number % 3, 8, 3).mul(255).byte().numpy()
        Image.fromarray(pattern).resize((64, 64)).save(folder / f"{number:02}.png")
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=3)
    # If the early layers train on so few pictures, PyTorch's own losses in f32 and f64 are 1e-2 apart in five steps.
    for name, weight in model.named_parameters():
        weight.requires_grad = name.startswith(("layer4.1", "fc"))
    nilas.export(model, torch.randn(2, 3, 64, 64), "resnet.pt2")
    normalize = transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
    folder = datasets.ImageFolder("resnet-data", transforms.Compose([transforms.ToTensor(), normalize]))
    task = Task(model, lambda batch: nn.functional.cross_entropy(model(batch[0]), batch[1]), 1e-4)
    compare("resnet", task, DataLoader(folder, batch_size=24), "loss=cross_entropy")


def sentences() -> None:
    words = [["thin", "melting", "broken", "wet"], ["thick", "solid", "frozen", "old"]]
    rows = [(f"The ice is {', '.join(random.choices(words[n % 2], k=1 + n % 7))}.", n % 2) for n in range(64)]
    Path("minilm-data").mkdir()
    with open("minilm-data/train.csv", "w") as file:
        csv.writer(file).writerows([("text", "label"), *rows])
    name = "sentence-transformers/all-MiniLM-L6-v2"
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=2, **no_dropout)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.save_pretrained("tokenizer")

    def collate(rows: list[tuple[str, int]]) -> dict[str, torch.Tensor]:
        texts, labels = zip(*rows, strict=True)
        return {**tokenizer(list(texts), padding=True, return_tensors="pt"), "labels": torch.tensor(labels)}

    nilas.export(model, collate(rows[:2]), "minilm.pt2")
    task = Task(model, lambda batch: model(**batch).loss, 2e-5)
    compare("minilm", task, DataLoader(rows, batch_size=8, collate_fn=collate), "text.tokenizer=tokenizer")


if __name__ == "__main__":
    L.seed_everything(0)
    pictures()
    sentences()
