use burn::module::{Lora, Param};
use burn::nn::conv::{Conv1d, Conv1dConfig};
use burn::nn::{BatchNorm, BatchNormConfig, LayerNorm, LayerNormConfig, Linear, LinearConfig};
use burn::prelude::*;
use nilas_pretrained::{Names, Pretrained, export};
use nilas_tests::{Need, Result, Suite, assert_fails, python};
use nilas_trainer::core::{Weights, load_lazily};

use crate::training::{Descent, batches, builder};

const NET: &str = "
import json, torch
from safetensors.torch import load_file, save_file
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = torch.nn.Conv1d(2, 3, 1), torch.nn.BatchNorm1d(3)
        self.mix, self.norm, self.head = torch.nn.Linear(4, 4), torch.nn.LayerNorm(4), torch.nn.Linear(4, 2)
        self.register_buffer('order', torch.tensor([2, 0, 1]))
        self.register_buffer('keep', torch.tensor([True, False]))
    def forward(self, x):
        return self.head(self.norm(self.mix(self.bn(self.conv(x))[:, self.order]))) * self.keep
torch.manual_seed(0)
net, x = Net().eval(), torch.arange(8.0).view(1, 2, 4)
";

#[derive(Module, Debug)]
struct Net {
    conv: Conv1d,
    bn: BatchNorm,
    mix: Linear,
    norm: LayerNorm,
    output: Linear,
    order: Param<Tensor<1, Int>>,
    keep: Param<Tensor<1, Bool>>,
}

impl Net {
    fn new(outputs: usize) -> Self {
        let device = &Device::flex();
        Self {
            conv: Conv1dConfig::new(2, 3, 1).init(device),
            bn: BatchNormConfig::new(3).init(device),
            mix: LinearConfig::new(4, 4).init(device),
            norm: LayerNormConfig::new(4).init(device),
            output: LinearConfig::new(4, outputs).init(device),
            order: Param::initialized(Default::default(), Tensor::zeros([3], device)),
            keep: Param::initialized(Default::default(), Tensor::from_data([false, false], device)),
        }
    }

    #[track_caller]
    fn assert_gives(&self, expected: &str) -> Result<()> {
        let x = Tensor::arange(0..8, &Device::flex()).float().reshape([1, 2, 4]);
        let hidden = self.bn.forward(self.conv.forward(x)).select(1, self.order.val());
        let y = self.output.forward(self.norm.forward(self.mix.forward(hidden)));
        let found: Vec<f32> =
            (y * self.keep.val().float().unsqueeze()).into_data().iter().collect();
        let expected: Vec<f32> = serde_json::from_str(expected)?;
        assert_eq!(found.len(), expected.len());
        assert!(
            found.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-4),
            "{found:?} against {expected:?}"
        );
        Ok(())
    }
}

fn names() -> Names {
    Names::new().rename(r"^output\.", "head.")
}

fn each_kind_of_file_gives_pytorchs_outputs() -> Result<()> {
    let script = "
import os
for tensor in [*net.parameters(), net.bn.running_mean, net.bn.running_var]:
    tensor.data = (torch.rand_like(tensor) + 0.25).bfloat16().float()
state = net.state_dict()
save_file(state, 'plain.safetensors')
save_file({k: v.bfloat16() if v.is_floating_point() else v for k, v in state.items()}, 'half.safetensors')
torch.save({**state, 'mix.weight': state['mix.weight'].T.contiguous().T}, 'strided.pt')
torch.save({'epoch': 3, 'state_dict': {'net.' + k: v for k, v in state.items()}}, 'lightning.ckpt')
torch.save({'epoch': 3, 'arch': 'net', 'state_dict': {'module.' + k: v for k, v in state.items()}, 'best_acc1': torch.tensor(71.5)}, 'model_best.pth.tar')
torch.save(state, 'legacy', _use_new_zipfile_serialization=False)
torch.save(state, 'pickle.safetensors')
save_file(state, 'safe.bin')
os.mkdir('sharded')
shard_of = {key: f'model-{index % 2}.safetensors' for index, key in enumerate(state)}
for shard in set(shard_of.values()):
    save_file({k: v for k, v in state.items() if shard_of[k] == shard}, f'sharded/{shard}')
json.dump({'weight_map': shard_of}, open('sharded/model.safetensors.index.json', 'w'))
print(net(x).flatten().tolist())";
    let expected = python(&format!("{NET}{script}"), &[])?;
    for (source, prefix) in [
        ("plain.safetensors", ""),
        ("half.safetensors", ""),
        ("strided.pt", ""),
        ("sharded", ""),
        ("lightning.ckpt", "state_dict.net."),
        ("model_best.pth.tar", "state_dict.module."),
        ("legacy", ""),
        ("pickle.safetensors", ""),
        ("safe.bin", ""),
    ] {
        let mut net = Net::new(2);
        Pretrained::open(source)?.load(&mut net, &names().prefix(prefix))?;
        net.assert_gives(&expected)?;
    }
    std::fs::remove_file("sharded/model-1.safetensors")?;
    assert_fails(Pretrained::open("sharded"), &["sharded", "model-1.safetensors"]);
    Ok(())
}

fn pytorch_opens_an_export_with_lora_merged() -> Result<()> {
    let mut net = Net::new(2).apply_lora(Lora::new(2, 4.0));
    net.keep =
        Param::initialized(Default::default(), Tensor::from_data([true, true], &Device::flex()));
    let weights = Weights::of(&net);
    let shifted = weights.iter().map(|(_, weight)| weight.clone().map_flat(|values| values + 0.25));
    Weights::of(&net).replace(&mut net, shifted.collect())?;
    export(&net, &names(), "out.safetensors")?;
    let script =
        "net.load_state_dict(load_file('out.safetensors'))\nprint(net(x).flatten().tolist())";
    net.assert_gives(&python(&format!("{NET}{script}"), &[])?)
}

fn an_export_repeats_to_the_byte_and_loads_lazily() -> Result<()> {
    let net = Net::new(2);
    export(&net, &Names::new(), "first.safetensors")?;
    for _ in 0..8 {
        export(&net, &Names::new(), "again.safetensors")?;
        assert!(std::fs::read("again.safetensors")? == std::fs::read("first.safetensors")?);
    }
    let mut other = Net::new(2);
    load_lazily(&mut other, "first.safetensors")?;
    assert_eq!(Weights::of(&other).checksum()?, Weights::of(&net).checksum()?);
    Ok(())
}

fn all_mismatches_are_reported_at_once() -> Result<()> {
    export(&Net::new(2), &names(), "net.safetensors")?;
    let file = Pretrained::open("net.safetensors")?;
    let mut net = Net::new(2);
    let before = Weights::of(&net).checksum()?;
    let outcome = file.load(&mut net, &Names::new());
    assert_fails(
        outcome,
        &["missing keys: output.weight, output.bias", "unexpected keys: head.bias, head.weight"],
    );
    assert_fails(file.load_partly(&mut net, &names().prefix("model.")), &["no key is shared"]);
    assert_fails(file.load(&mut net, &names().skip("(")), &["\"(\" is no pattern"]);
    assert_fails(file.load(&mut net, &names().rename("mix", "head")), &["both named head.weight"]);
    assert_eq!(Weights::of(&net).checksum()?, before);

    let mismatch = file.load_partly(&mut net, &Names::new())?;
    assert_eq!((mismatch.missing.len(), mismatch.unexpected.len()), (2, 2));
    assert_ne!(Weights::of(&net).checksum()?, before);
    let outcome = file.load_partly(&mut Net::new(5), &names());
    assert_fails(
        outcome,
        &["net.safetensors", "head.weight has the shape [2, 4]", "[5, 4]", "head.bias"],
    );
    Ok(file.load(&mut Net::new(5), &names().skip("^head"))?)
}

fn a_damaged_file_is_an_error_that_names_it() -> Result<()> {
    export(&Net::new(2), &names(), "net.safetensors")?;
    let whole = std::fs::read("net.safetensors")?;
    let huge_header = [&(1_u64 << 40).to_le_bytes(), &whole[8..]].concat();
    for name in ["bad.safetensors", "bad.pt", "bad.json", "bad.onnx"] {
        for bytes in
            [&whole[..whole.len() - 3], &whole[..20], &huge_header, b"", b"version https://git-lfs"]
        {
            std::fs::write(name, bytes)?;
            assert_fails(Pretrained::open(name), &[name]);
        }
    }
    std::fs::write("index.json", r#"{"weight_map": {"a": "../net.safetensors"}}"#)?;
    assert_fails(Pretrained::open("index.json"), &["isn't beside it"]);
    assert_fails(Pretrained::open("models/absent.safetensors"), &["models/absent.safetensors"]);
    assert_fails(export(&Net::new(2), &names(), "net.pt"), &["net.pt", ".safetensors"]);
    Ok(())
}

fn a_nilas_checkpoint_loads_in_part() -> Result<()> {
    let mut trainer = builder().max_epochs(1).build()?;
    let mut trained = Descent::new(3, trainer.device());
    let path =
        trainer.fit(&mut trained, &mut batches(), ())?.best_model_path.expect("a checkpoint");
    let mut other = Descent::new(7, &Device::flex());
    Pretrained::open(path)?.load(&mut other, &Names::new().skip("ballast"))?;
    assert_eq!(other.weight.val().into_data(), trained.weight.val().into_data());
    Ok(())
}

pub fn register(suite: &mut Suite) {
    suite.test_with(&[Need::Python], each_kind_of_file_gives_pytorchs_outputs);
    suite.test_with(&[Need::Python], pytorch_opens_an_export_with_lora_merged);
    suite.test(an_export_repeats_to_the_byte_and_loads_lazily);
    suite.test(all_mismatches_are_reported_at_once);
    suite.test(a_damaged_file_is_an_error_that_names_it);
    suite.test(a_nilas_checkpoint_loads_in_part);
}
