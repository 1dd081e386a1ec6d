"""`nilas fit`, against a plain PyTorch loop and against itself."""

import subprocess
import time
from pathlib import Path

import nilas
import torch
from program import ACCELERATOR, command, logged, printed, run
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close


class Classifier(nn.Module):
    def __init__(self, dropout: float = 0.0) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.SiLU())
        self.embed = nn.Linear(8, 32)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 48), nn.GELU(), nn.Dropout(dropout), nn.Linear(48, 32))
            for _ in range(2)
        )
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.head = nn.Linear(32, 4)

    def forward(self, x: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        tokens = self.embed(self.stem(x).flatten(2).transpose(1, 2))
        for block in self.blocks:
            tokens = tokens + block(tokens)
        logits = self.head(tokens.mean(1)) * self.scale
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits, "size": logits.abs().mean()}


def prepared(dropout: float = 0.0) -> tuple[Classifier, dict[str, torch.Tensor]]:
    torch.manual_seed(0)
    model, labels = Classifier(dropout), torch.randint(0, 4, (64,))
    data = {"x": torch.randn(64, 3, 6, 6) + torch.randn(4, 3, 1, 1)[labels], "labels": labels}
    save_file(data, "data.safetensors")
    nilas.export(model, {name: tensor[:2] for name, tensor in data.items()}, "model.pt2")
    return model, data


def fit(name: str, *settings: str) -> dict[str, torch.Tensor]:
    usual = ["batch_size=16", "shuffle=false", "trainer.max_epochs=3", f"trainer.run_dir={name}"]
    run("fit model.pt2 --data data.safetensors", *usual, *settings)
    return load_file(f"{name}/model.safetensors")


def a_fit_matches_pytorch_and_its_weights_load() -> None:
    model, data = prepared()
    settings = ["optimizer=sgd", "lr=0.05", "momentum=0.9", "weight_decay=0.01"]
    weights = fit("run", *settings)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.01)
    history = []
    for start in list(range(0, 64, 16)) * 3:
        outputs = model(**{name: tensor[start : start + 16] for name, tensor in data.items()})
        optimizer.zero_grad()
        outputs["loss"].backward()
        optimizer.step()
        history.append(outputs)
    for name in ("loss", "size"):
        assert_close(logged("run", name), [outputs[name].item() for outputs in history], rtol=1e-4, atol=1e-5)
    assert_close(weights, dict(model.state_dict()), rtol=1e-4, atol=1e-5)
    assert_close(fit("recomputed", *settings, 'recompute=["stem", "blocks.*"]'), weights, rtol=1e-4, atol=1e-5)

    loaded = Classifier().eval()
    loaded.load_state_dict(weights, strict=True)
    checkpoint = next(Path("run/checkpoints").glob("*.ckpt"))
    text = run(f"validate model.pt2 --data data.safetensors --ckpt_path {checkpoint}", 'metrics=["accuracy"]')
    outputs = loaded(**data)
    accuracy = (outputs["logits"].argmax(1) == data["labels"]).float().mean()
    found = [float(printed(text, name)) for name in ("val_loss", "val_accuracy")]
    assert_close(found, [outputs["loss"].item(), accuracy.item()], rtol=1e-4, atol=1e-5)


class Dropouts(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        x, functions = x * self.weight, nn.functional
        zeros = torch.zeros_like(x)
        attended = functions.scaled_dot_product_attention(zeros, zeros, x, dropout_p=0.25 * self.training)
        plain = functions.dropout(x, 0.25, self.training)
        planes = functions.dropout2d(x, 0.25, self.training)
        samples = x * x.new_empty(x.shape[0], 1, 1, 1).bernoulli_(0.75).div_(0.75) if self.training else x
        noise = torch.randn_like(x) * self.training
        return {
            "loss": plain.mean(),
            "means": (planes.mean() + samples.mean() + attended.mean()) / 3,
            "zeros": ((plain == 0).float().mean() + (planes == 0).float().mean() + (samples == 0).float().mean()) / 3,
            "uneven": planes.std((2, 3)).max() + samples.std((1, 2, 3)).max(),
            "attention": attended.var(),
            "noise": noise.var(),
        }


def dropout_is_random_in_training_and_off_in_validation() -> None:
    save_file({"x": torch.ones(512, 4, 8, 8)}, "data.safetensors")
    nilas.export(Dropouts(), torch.ones(2, 4, 8, 8), "model.pt2")
    settings = ["lr=0.0", "batch_size=512", "trainer.max_epochs=8", "trainer.run_dir=run"]
    run("fit model.pt2 --data data.safetensors --val_data data.safetensors", *settings)
    assert len(set(logged("run", "loss"))) == 8
    # Each output of attention is the mean of eight ones, under dropout.
    in_training = {"loss": 1, "means": 1, "zeros": 0.25, "uneven": 0, "attention": 1 / 3 / 8, "noise": 1}
    for name, expected in in_training.items():
        assert_close(sum(logged("run", name)) / 8, float(expected), rtol=0.04, atol=1e-5, msg=name)
        assert_close(logged("run", f"val_{name}"), [float(name in ("loss", "means"))] * 8, rtol=0, atol=1e-5)


def a_killed_fit_resumes() -> None:
    prepared(dropout=0.2)
    settings = ["batch_size=8", "trainer.max_epochs=40", "schedule=cosine", "trainer.resume_interval=0.1"]
    arguments = "fit model.pt2 --data data.safetensors"
    run(arguments, *settings, "trainer.run_dir=whole")
    with subprocess.Popen(command(arguments, *settings, "trainer.run_dir=broken"), stderr=subprocess.DEVNULL) as job:
        while job.poll() is None and not any(Path("broken").glob("checkpoints/resume/*.ckpt")):
            time.sleep(0.002)
        job.kill()
    assert job.returncode == -9
    assert "Resuming" in run(arguments, *settings, "trainer.run_dir=broken")
    limit = 0.0 if ACCELERATOR == "cpu" else 1e-3
    assert_close(*(load_file(f"{name}/model.safetensors") for name in ("broken", "whole")), rtol=0, atol=limit)


def every_precision_learns() -> None:
    model, _ = prepared()
    fit("32-true")
    expected = logged("32-true", "loss")
    assert expected[-1] < 0.7 * expected[0]
    for precision in ["16-mixed", "bf16-mixed", "bf16-true"] + ["64-true"] * (ACCELERATOR == "cpu"):
        model.load_state_dict(fit(precision, f"trainer.precision={precision}"), strict=True)
        assert_close(logged(precision, "loss")[:2], expected[:2], rtol=0.02, atol=0)
        assert logged(precision, "loss")[-1] < 0.8 * expected[0], precision


def only_what_is_chosen_is_trained() -> None:
    model, _ = prepared()

    def changed(name: str, *settings: str) -> set[str]:
        weights = fit(name, *settings)
        assert weights.keys() == model.state_dict().keys()
        return {key for key, value in model.named_parameters() if not value.equal(weights[key])}

    frozen = ['freeze=["stem", "embed", "blocks", "scale"]', 'unfreeze=["blocks.*.4.bias"]']
    assert changed("frozen", *frozen) == {"head.weight", "head.bias", "blocks.0.4.bias", "blocks.1.4.bias"}
    lora = ['lora.target_modules=["blocks.0.1"]', 'lora.modules_to_save=["head"]', "lora.rank=2", "lr=0.01"]
    assert changed("lora", *lora, 'recompute=["blocks.*"]') == {"blocks.0.1.weight", "head.weight", "head.bias"}
    change = load_file("lora/model.safetensors")["blocks.0.1.weight"] - model.blocks[0][1].weight
    assert torch.linalg.matrix_rank(change, rtol=1e-3) == 2


class Distilled(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.teacher, self.norm, self.first, self.second = nn.Linear(3, 3), nn.BatchNorm1d(3), *[nn.Linear(3, 3)] * 2
        self.other = nn.Linear(3, 3)
        self.other.weight = self.first.weight
        self.register_buffer("tokens", torch.tensor([2**24 + 1, -(2**40) - 1]))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        self.tokens += 1
        with torch.inference_mode():
            target = self.teacher(x)
        return nn.functional.mse_loss(self.other(self.second(self.first(self.norm(x)))), target.clone())


def what_pytorch_leaves_alone_stays() -> None:
    model = Distilled()
    model.norm.eval()
    save_file({"x": torch.randn(32, 3)}, "data.safetensors")
    nilas.export(model, torch.randn(2, 3), "model.pt2")
    weights = fit("run", 'freeze=["other"]')
    changed = {name for name, value in model.state_dict().items() if not value.equal(weights[name])}
    assert changed == {"norm.weight", "norm.bias", "first.bias", "second.bias", "tokens"}, changed
    assert weights["tokens"].equal(model.tokens + 6)
    Path("model.safetensors").write_text("the user's")
    run("fit model.pt2 --data data.safetensors", "trainer.fast_dev_run=1")
    assert Path("model.safetensors").read_text() == "the user's"


def ranks_and_shards_give_one_process_result() -> None:
    prepared()
    sgd = ["optimizer=sgd", "lr=0.05", "momentum=0.9"]
    two = [*sgd, "trainer.devices=2", "batch_size=8"]
    assert_close(fit("synced", *two, "trainer.sync_batchnorm=true"), fit("one", *sgd), rtol=1e-4, atol=1e-5)
    expected = fit("two", *two)
    assert_close(fit("optimizer", *two, "trainer.shard_optimizer=true"), expected, rtol=1e-4, atol=1e-5)
    sharded = fit("sharded", *two, "trainer.shard_parameters=true", 'recompute=["blocks.*"]')
    assert_close(sharded, expected, rtol=1e-4, atol=1e-5)


def a_fit_stops_early_and_exports_its_best_weights() -> None:
    model, data = prepared()
    # The better the model learns, the worse it does on these.
    other = {"x": data["x"], "labels": (data["labels"] + 1) % 4}
    save_file(other, "other.safetensors")
    arguments = "fit model.pt2 --data data.safetensors --val_data other.safetensors --output best.safetensors"
    run(arguments, "lr=0.01", "patience=2", "trainer.max_epochs=50", "trainer.run_dir=run")
    losses = logged("run", "val_loss")
    assert losses.index(min(losses)) == len(losses) - 3
    model.load_state_dict(load_file("best.safetensors"))
    assert_close(model.eval()(**other)["loss"].item(), min(losses), rtol=1e-4, atol=0)
