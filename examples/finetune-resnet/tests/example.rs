//! Runs the example, and holds it to timm.

#[path = "../src/model.rs"]
mod model;

use burn::prelude::*;
use nilas_pretrained::{Names, Pretrained};
use nilas_tests::{Need, Result, Suite, binary, python, run};

fn the_first_outputs_match_timms() -> Result<()> {
    const SCRIPT: &str = "
import timm, torch
net = timm.create_model('hf_hub:timm/resnet18.a1_in1k', pretrained=True, num_classes=0).eval()
print(net(torch.arange(2 * 3 * 64 * 64.0).remainder(37).view(2, 3, 64, 64) / 18 - 1).flatten().tolist())";
    let device = Device::flex();
    let mut net = model::ResNet::new(&device);
    Pretrained::open("timm/resnet18.a1_in1k")?.load(&mut net, &Names::new().skip("^fc"))?;
    let pictures =
        Tensor::arange(0..2 * 3 * 64 * 64, &device).remainder_scalar(37).float() / 18 - 1;
    let found: Vec<f32> =
        net.forward(pictures.reshape([2, 3, 64, 64])).into_data().iter().collect();
    let expected: Vec<f32> = serde_json::from_str(&python(SCRIPT, &[])?)?;
    assert_eq!([found.len(), expected.len()], [2 * model::FEATURES; 2]);
    let error = found.iter().zip(expected).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp);
    println!("the largest difference is {error:?}");
    assert!(error < Some(1e-3));
    Ok(())
}

fn it_learns_frozen_then_thawed_and_timm_opens_the_export() -> Result<()> {
    const DRAW: &str = "
import os, numpy as np
from PIL import Image
rng, (y, x) = np.random.default_rng(0), np.mgrid[:80, :80]
for split, count in [('train', 24), ('val', 8)]:
    for name, stripes in [('across', y), ('down', x), ('flat', 0 * x)]:
        os.makedirs(f'data/{split}/{name}')
        for index in range(count):
            pixels = 128 + np.sin(stripes / rng.uniform(1, 3))[..., None] * rng.uniform(40, 100, 3) + rng.normal(0, 5, (80, 80, 3))
            Image.fromarray(pixels.clip(0, 255).astype('uint8')).save(f'data/{split}/{name}/{index}.png')";
    const JUDGE: &str = "
import pathlib, sys, timm, torch
from safetensors.torch import load_file
from torchmetrics.functional.classification import multiclass_f1_score
from torchvision import datasets, transforms as T
net = timm.create_model('hf_hub:timm/resnet18.a1_in1k', pretrained=True, num_classes=3).eval()
first = {name: value.clone() for name, value in net.state_dict().items()}
def has_trained(state):
    return any(not torch.equal(state[name], first[name]) for name in ['conv1.weight', 'bn1.running_mean'])
assert not has_trained(load_file('frozen.safetensors'))
best = pathlib.Path(sys.argv[1])
last = load_file(max(best.parent.glob('resume/*.ckpt')))
assert has_trained({name.removeprefix('weights.backbone.'): value for name, value in last.items()})
net.load_state_dict(load_file('resnet18.safetensors'))
assert torch.equal(net.fc.bias, load_file(best)['weights.fc.bias'])
normalize = T.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
val = datasets.ImageFolder('data/val', T.Compose([T.Resize(73), T.CenterCrop(64), T.ToTensor(), normalize]))
pictures, classes = torch.utils.data.default_collate(list(val))
print(multiclass_f1_score(net(pictures), classes, 3).item())";
    python(DRAW, &[])?;
    let fit = |epochs: &str| {
        let mut command = binary(env!("CARGO_BIN_EXE_finetune-resnet"));
        command.args("fit --set size=64 --set batch_size=12 --set lr=0.005 --set trainer.accelerator=cpu --set".split(' '));
        run(command.arg(format!("trainer.max_epochs={epochs}")))
            .map(|outcome| outcome.succeeded().stdout)
    };
    fit("1")?;
    std::fs::rename("resnet18.safetensors", "frozen.safetensors")?;
    let printed = fit("4")?;
    let ours: f64 = printed
        .lines()
        .find_map(|line| line.strip_prefix("best_model_score = "))
        .expect("an F1")
        .parse()?;
    let best = printed.lines().find_map(|line| line.strip_prefix("best_model_path = "));
    let theirs: f64 = python(JUDGE, &[best.expect("a checkpoint")])?.trim().parse()?;
    assert!(ours > 0.9 && (ours - theirs).abs() < 1e-6, "F1 is {ours} here and {theirs} in timm");

    for precision in ["16-mixed", "bf16-mixed"] {
        let arguments = format!(
            "fit --set size=32 --set batch_size=12 --set trainer.accelerator=cpu \
             --set trainer.max_epochs=2 --set trainer.precision={precision}"
        );
        run(binary(env!("CARGO_BIN_EXE_finetune-resnet")).args(arguments.split(' ')))?.succeeded();
    }
    Ok(())
}

fn main() -> std::process::ExitCode {
    assert!(include_str!("../src/main.rs").lines().count() < 100);
    let mut suite = Suite::default();
    suite.test_with(&[Need::Hub, Need::Python], the_first_outputs_match_timms);
    suite.test_with(
        &[Need::Hub, Need::Python],
        it_learns_frozen_then_thawed_and_timm_opens_the_export,
    );
    suite.main()
}
