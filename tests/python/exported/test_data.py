"""How the `nilas` program matches data with a model's inputs."""

import json
from pathlib import Path

import nilas
import numpy as np
import torch
from program import fails, logged, printed, run
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close


class Table(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear, self.embedding = nn.Linear(3, 2), nn.Embedding(5, 2)

    def forward(self, x: torch.Tensor, kind: torch.Tensor) -> torch.Tensor:
        return self.linear(x) + self.embedding(kind)


def table() -> tuple[Table, torch.Tensor, torch.Tensor]:
    torch.manual_seed(0)
    model, x, kind = Table(), torch.randn(9, 3), torch.randint(0, 5, (9,))
    nilas.export(model, (x, kind), "model.pt2")
    return model, x, kind


def predicted(data: str, *settings: str) -> dict[str, torch.Tensor]:
    run(f"predict model.pt2 --data {data} --output out.safetensors", "batch_size=4", *settings)
    return load_file("out.safetensors")


def every_format_gives_the_same_predictions() -> None:
    import pyarrow
    import pyarrow.parquet
    import webdataset

    model, x, kind = table()
    rows = [{"x": row, "kind": number} for row, number in zip(x.tolist(), kind.tolist(), strict=True)]
    Path("arrays").mkdir()
    np.save("arrays/x.npy", x.double().numpy())
    np.save("arrays/kind.npy", kind.to(torch.uint8).numpy())
    save_file({"x": x, "kind": kind}, "a.safetensors")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "a.parquet", row_group_size=2)
    Path("a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) + "\n")
    Path("a.csv").write_text("\ufeffkind, x\r\n" + "".join(f'{row["kind"]},"{row["x"]}"\r\n' for row in rows) + ",\r\n")
    with webdataset.TarWriter("a.tar") as writer:
        for number, row in enumerate(rows):
            writer.write({"__key__": str(number), "npy": x[number].numpy(), "cls": row["kind"]})
    expected = {"output.0": model(x, kind).detach()}
    for data in ("arrays", "a.safetensors", "a.parquet", "a.jsonl", "a.csv"):
        assert_close(predicted(data), expected, msg=data)
    assert_close(predicted("a.tar", "columns.x=npy", "columns.kind=cls"), expected)
    assert_close(predicted("a.csv", "trainer.devices=2"), expected)


def text_is_tokenized_and_padded_as_in_transformers() -> None:
    import transformers

    words = "[PAD] [UNK] [CLS] [SEP] [MASK] the ice is thin thick ##er , not".split()
    tokenizer = transformers.BertTokenizer(vocab={word: number for number, word in enumerate(words)})
    tokenizer.save_pretrained("tokenizer")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=len(words), initializer_range=0.5, **sizes)
    model = transformers.BertForSequenceClassification(config).eval()
    texts = ["The ice", "thicker, not thin", "Ïce is thé unknown " * 5, "thin", "the ice is thick"]
    names = ["pos", "neg", "pos", "neg", "neg"]
    Path("a.csv").write_text("text,label\n" + "".join(f'"{a}",{b}\n' for a, b in zip(texts, names, strict=True)))
    batch = tokenizer(texts, padding=True, truncation=True, max_length=10, return_tensors="pt")
    batch["labels"] = torch.tensor([name == "pos" for name in names]).long()
    nilas.export(model, batch, "model.pt2")
    settings = ["text.tokenizer=tokenizer", "text.max_length=10", "batch_size=2"]
    outputs = model(**batch)
    fails(["classes"], "test model.pt2 --data a.csv", *settings)
    text = run("test model.pt2 --data a.csv", *settings, 'classes=["neg", "pos"]')
    assert_close(float(printed(text, "test_loss")), outputs.loss.item(), rtol=1e-4, atol=0)
    # New data has no labels, though the model takes them.
    Path("new.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    assert_close(predicted("new.jsonl", *settings)["logits"], outputs.logits, rtol=1e-4, atol=1e-5)

    # A decoder pools at the last token that isn't padding, so it matters which token that is.
    tokenizer.pad_token = "[MASK]"
    tokenizer.backend_tokenizer.no_padding()
    tokenizer.save_pretrained("tokenizer")
    batch = tokenizer(texts, padding=True, truncation=True, max_length=10, return_tensors="pt")
    nilas.export(Tokens(), batch["input_ids"], "model.pt2")
    assert predicted("new.jsonl", *settings, "batch_size=5")["output.0"].equal(batch["input_ids"] + 1)


class Tokens(nn.Module):
    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        return input_ids + 1


class Brightness(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.tensor([-4.0, 4.0]))

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        means = x.mean((1, 2, 3))
        return {"logits": (means[:, None] - 0.5) * self.gain, "contrast": means.max() - means.min()}


def pictures_are_read_from_folders_and_mixed() -> None:
    from PIL import Image

    for split in ("train", "val"):
        for name in ("black", "white"):
            Path(f"pictures/{split}/{name}").mkdir(parents=True)
            Image.new("RGB", (20, 30), name).save(f"pictures/{split}/{name}/a.png")
    nilas.export(Brightness(), torch.ones(2, 3, 16, 16), "model.pt2")
    usual = [
        "loss=cross_entropy",
        "lr=0.0",
        "pictures.mean=[0, 0, 0]",
        "pictures.std=[1, 1, 1]",
        "trainer.max_epochs=9",
    ]
    for method in ("mixup", "cutmix"):
        run("fit model.pt2 --data pictures", *usual, f"pictures.{method}_alpha=1.0", f"trainer.run_dir={method}")
        contrast = torch.tensor(logged(method, "contrast"))
        assert len(contrast.unique()) > 5 and logged(method, "val_contrast") == [1.0] * 9
        # The loss is the same whether a picture keeps this share or gives it away.
        share, margin = (1 + contrast) / 2, 4 * contrast
        expected = share * nn.functional.softplus(-margin) + (1 - share) * nn.functional.softplus(margin)
        assert_close(torch.tensor(logged(method, "loss")), expected, rtol=1e-4, atol=1e-5)
    assert predicted("pictures/val/white", *usual)["logits"].tolist() == [[-2, 2]]


class Regressor(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.tensor([1.0, 10.0]))

    def forward(self, x: torch.Tensor, y: torch.Tensor) -> dict[str, torch.Tensor]:
        guess = x @ self.gain
        return {"loss": nn.functional.mse_loss(guess, y), "guess": guess, "own": y.mean()}


def columns_and_splits_are_the_ones_that_are_meant() -> None:
    nilas.export(Regressor(), (torch.ones(2, 2), torch.ones(2)), "model.pt2")
    Path("data").mkdir()
    for name, y in [("train-00000", 1), ("house_validation", 2), ("test-00000", 3)]:
        Path(f"data/{name}.csv").write_text(f"a,b,y,label\n1,2,{y},25\n")
    row = 'columns.x=["a", "b"]'
    text = run("fit model.pt2 --data data", row, "lr=0.0", "trainer.max_epochs=1", 'metrics=["rmse"]')
    assert [float(printed(text, name)) for name in ("own", "val_own", "val_rmse")] == [1, 2, 19]
    text = run("test model.pt2 --data data", row, "loss=l1", "target=label")
    assert [float(printed(text, name)) for name in ("test_own", "test_loss")] == [3, 4]
    Path("new.csv").write_text("b,a\n2,3\n")
    assert predicted("new.csv", row)["guess"].tolist() == [23]
    for name, lines, words in [
        ("a.csv", 'a,b,y\n1,2,"10,5"\n', ["line 2", "10,5"]),
        ("a.csv", "a;b;y\n1;2;3\n", ["commas"]),
        ("a.tsv", 'a\tb\ty\tnote\n1\t2\t3\t"Good\n1\t2\t3\tBad\n', ["line 2", "quote"]),
        ("a.jsonl", '{"a": 1, "b": 2, "y": 3}\n{"a": 1, "b": 2, "y": "NA"}', ["line 2", "NA"]),
    ]:
        Path(name).write_text(lines)
        fails(words, f"fit model.pt2 --data {name}", row, "trainer.max_epochs=1")


def bad_data_is_an_error_that_says_where() -> None:
    table()
    for line, words in [
        ('{"x": [1, 2, 3], "kind": 1.5}', ["line 2", "kind", "1.5"]),
        ('{"x": [1, null, 3], "kind": 1}', ["line 2", "the column x"]),
        ('{"x": [1, 2], "kind": 1}', ["line 2", "[2]"]),
        ('{"x": [1, 2, 3]}', ["line 2", "no column matches kind"]),
        ('{"x": [1, 2, 3], "kind": 5}', ["embedding", "self.embedding(kind)"]),
        ('{"x": [1, 2, 3], "kind": ', ["line 2", "JSON"]),
    ]:
        Path("a.jsonl").write_text('{"x": [1, 2, 3], "kind": 1}\n' + line)
        fails(words, "predict model.pt2 --data a.jsonl --output out.safetensors")
        assert not Path("out.safetensors").exists()
    Path("a.jsonl").write_text('{"x": [1, 2, 3], "kind": 1, "y": 1}')
    fails(["returns no loss"], "fit model.pt2 --data a.jsonl", "trainer.max_epochs=1")
    fails(["[1, 2]", "target"], "fit model.pt2 --data a.jsonl", "trainer.max_epochs=1", "loss=mse")
