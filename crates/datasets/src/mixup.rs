//! Mixup and CutMix, which blend each picture of a batch with another.

use nilas_core::{Result, Rng, ensure};
use nilas_data::ndarray::{Array1, Array3, Array4, s};
use nilas_data::{Collate, Dataset};
use rand_distr::{Beta, Distribution};

/// Mixes each picture with the one before it in its batch, as torchvision's `MixUp` and `CutMix` do.
///
/// A batch then has four parts: the pictures, their classes, their partners' classes, and one number,
/// which is the share that is left of each picture. Train on
/// `loss(logits, classes) * share + loss(logits, partners) * (1 - share)`.
///
/// ```no_run
/// # use nilas_datasets::{ImageFolder, Mixup, Transform};
/// let folder = ImageFolder::open("pets/train", Transform::random_resized_crop(224))?;
/// let loader = nilas_data::DataLoader::new(Mixup::new(0.2, 1.0)?.dataset(folder)).shuffle(true);
/// # Ok::<(), nilas_data::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Mixup {
    mixup_alpha: f64,
    cutmix_alpha: f64,
}

/// A picture and its class, which are mixed with others when their batch is collated.
#[derive(Debug)]
pub struct MixupSample {
    sample: (Array3<f32>, i64),
    mixup: Mixup,
    rng: Rng,
}

impl Mixup {
    /// Each method draws its share from `Beta(alpha, alpha)`, and is off if its alpha is 0. If both
    /// are on, each batch gets one of them at random.
    pub fn new(mixup_alpha: f64, cutmix_alpha: f64) -> Result<Self> {
        let alphas = [mixup_alpha, cutmix_alpha];
        ensure!(
            alphas.iter().all(|alpha| (0.0..=1000.0).contains(alpha)),
            "the alphas of mixup and CutMix must be from 0 to 1000, not {alphas:?}"
        );
        Ok(Self { mixup_alpha, cutmix_alpha })
    }

    /// The same samples, in batches that are mixed.
    pub fn dataset(
        self,
        pictures: impl Dataset<Sample = (Array3<f32>, i64)>,
    ) -> impl Dataset<Sample = MixupSample> {
        Mixed(self, pictures)
    }

    /// Does the same for one sample of a stream.
    pub fn sample(self, sample: (Array3<f32>, i64), rng: &Rng) -> MixupSample {
        MixupSample { sample, mixup: self, rng: rng.clone() }
    }

    /// Mixes a batch in place, and returns the share that is left of each picture.
    #[doc(hidden)]
    pub fn mix(self, pictures: &mut Array4<f32>, rng: &mut Rng) -> f32 {
        let cuts = self.mixup_alpha == 0.0 || (self.cutmix_alpha > 0.0 && rng.uniform() < 0.5);
        let alpha = if cuts { self.cutmix_alpha } else { self.mixup_alpha };
        let Ok(beta) = Beta::new(alpha, alpha) else { return 1.0 };
        let (share, (count, _, height, width)) = (beta.sample(rng) as f32, pictures.dim());
        let [rows, columns] = [height, width].map(|side| {
            let (centre, half) =
                (rng.below(side), (0.5 * (1.0 - share).sqrt() * side as f32) as usize);
            if cuts { centre.saturating_sub(half)..side.min(centre + half) } else { 0..side }
        });
        let replaced = (rows.len() * columns.len()) as f32 / (height * width) as f32;
        let (kept, mut area) =
            (if cuts { 0.0 } else { share }, pictures.slice_mut(s![.., .., rows, columns]));
        let mut partner = area.slice(s![count - 1, .., .., ..]).to_owned();
        for mut picture in area.outer_iter_mut() {
            nilas_data::ndarray::Zip::from(&mut picture).and(&mut partner).for_each(
                |own, other| {
                    (*own, *other) = (kept * *own + (1.0 - kept) * *other, *own);
                },
            );
        }
        if cuts { 1.0 - replaced } else { share }
    }
}

impl Collate for MixupSample {
    type Host = (Array4<f32>, Array1<i64>, Array1<i64>, Array1<f32>);

    fn collate(samples: Vec<Self>) -> Result<Self::Host> {
        let (mixup, mut rng) = (samples[0].mixup, samples[0].rng.clone());
        let (mut pictures, classes) =
            Collate::collate(Vec::from_iter(samples.into_iter().map(|own| own.sample)))?;
        let share = mixup.mix(&mut pictures, &mut rng);
        let mut partners = classes.to_vec();
        partners.rotate_right(1);
        Ok((pictures, classes, partners.into(), vec![share].into()))
    }
}

struct Mixed<D>(Mixup, D);

impl<D: Dataset<Sample = (Array3<f32>, i64)>> Dataset for Mixed<D> {
    type Sample = MixupSample;

    fn len(&self) -> usize {
        self.1.len()
    }

    fn identity(&self) -> String {
        format!(
            "{}, mixup {}, CutMix {}",
            self.1.identity(),
            self.0.mixup_alpha,
            self.0.cutmix_alpha
        )
    }

    fn fingerprint(&self) -> Result<Option<u64>> {
        self.1.fingerprint()
    }

    fn get(&self, index: usize, rng: &mut Rng) -> Result<MixupSample> {
        Ok(self.0.sample(self.1.get(index, rng)?, rng))
    }
}
