//! Tells two kinds of DNA apart: three million strings in padded batches, with workers and pinned
//! memory, on two ranks.

use std::time::Instant;

use burn::nn::{Embedding, EmbeddingConfig, Linear, LinearConfig};
use burn::prelude::*;
use clap::Parser;
use ndarray::Array1;
use nilas_trainer::core::Share;
use nilas_trainer::prelude::*;

const BATCH_SIZE: usize = 2600;
const LETTERS: &[u8; 4] = b"ACGT";

/// Trains on generated strings.
#[derive(Parser)]
struct Flags {
    /// The training strings; a hundredth as many are for validation.
    #[arg(long, default_value_t = 3_000_000)]
    strings: usize,
    /// Loader threads for each rank.
    #[arg(long, default_value_t = 2)]
    workers: usize,
    /// Trainer settings in TOML, such as 'gpus = [0, 1]'.
    #[arg(long)]
    set: Vec<String>,
    /// Only times an epoch of the loader, as peers/bench_loader.py does.
    #[arg(long)]
    time_loader: bool,
}

/// 8 to 40 letters each. The odd ones are rich in C and G.
struct Strings(Vec<String>);

impl Strings {
    fn generate(count: usize, seed: Seed) -> Self {
        let mut rng = seed.rng();
        let string = |index: usize| {
            let letters = [b"AACGTT", b"ACCGGT"][index % 2];
            (0..8 + rng.below(33)).map(|_| char::from(letters[rng.below(6)])).collect()
        };
        Self((0..count).map(string).collect())
    }
}

impl Dataset for Strings {
    type Sample = (Padded<Array1<i32>>, i64);

    fn len(&self) -> usize {
        self.0.len()
    }

    /// Token 0 is padding.
    fn get(&self, index: usize, _: &mut Rng) -> Result<Self::Sample> {
        let token = |letter| {
            LETTERS.iter().zip(1..).map(|(&known, id)| id * i32::from(known == letter)).sum()
        };
        Ok((Padded(self.0[index].bytes().map(token).collect()), (index % 2) as i64))
    }
}

type Batch = ((Tensor<2, Int>, Tensor<1, Int>), Tensor<1, Int>);

#[derive(Module, Debug)]
struct Reader {
    embedding: Embedding,
    head: Linear,
}

impl Reader {
    fn logits(&self, (tokens, lengths): (Tensor<2, Int>, Tensor<1, Int>)) -> Tensor<2> {
        let present = tokens.clone().greater_elem(0).float().unsqueeze_dim::<3>(1);
        let sums = present.matmul(self.embedding.forward(tokens)).squeeze_dim::<2>(1);
        self.head.forward(sums / lengths.float().unsqueeze_dim(1))
    }
}

impl Task for Reader {
    type Batch = Batch;

    fn training_step(&mut self, (text, kinds): Batch, context: &mut Context) -> Result<Tensor<1>> {
        let loss = loss::cross_entropy(self.logits(text), kinds);
        context.log("loss", &loss).prog_bar(true);
        Ok(loss)
    }

    fn validation_step(&mut self, (text, kinds): Batch, context: &mut Context) -> Result<()> {
        let right = self.logits(text).argmax(1).squeeze_dim(1).equal(kinds);
        context.log("val_accuracy", right.float().mean()).prog_bar(true);
        Ok(())
    }

    fn configure_optimizers(&self) -> Result<Optimization> {
        Ok(Optimization::new(AdamW::new(0.02)).schedule(Cosine::new()))
    }
}

fn main() -> Result<()> {
    let flags = Flags::parse();
    let loader = |count, seed| {
        let loader = DataLoader::new(Strings::generate(count, Seed(seed)));
        loader.batch_size(BATCH_SIZE).num_workers(flags.workers).pin_memory(true)
    };
    if flags.time_loader {
        let mut loader = loader(flags.strings, 1).shuffle(true);
        let start = Instant::now();
        let mut batches = loader.batches(&Share::new(Seed(0), 0, &Device::flex()))?;
        let strings = batches.try_fold(0, |sum, batch| batch.map(|batch| sum + batch.samples))?;
        println!(r#"{{"strings_per_s": {:.0}}}"#, strings as f64 / start.elapsed().as_secs_f64());
        return Ok(());
    }

    nilas_trainer::print_diagnostics();
    let builder = Trainer::builder().devices(2).max_epochs(10);
    let mut trainer = builder.toml(&flags.set.join("\n"))?.build()?;
    let mut task = Reader {
        embedding: EmbeddingConfig::new(LETTERS.len() + 1, 2).init(trainer.device()),
        head: LinearConfig::new(2, 2).init(trainer.device()),
    };
    let train = loader(flags.strings, 1);
    let mut validation = loader(flags.strings.div_ceil(100), 2);
    trainer.fit(&mut task, &mut train.shuffle(true), &mut validation).map(drop)
}
