//! Matches the model's inputs with a record's columns, and converts each to what the model takes.

use ndarray::{Array1, ArrayD, Axis, arr0};
use nilas_datasets::{Mixup, Transform};
use nilas_pytorch::{Input, Kind};
use nilas_trainer::core::ensure;
use nilas_trainer::prelude::{Error, Result, Rng, Stage};

use super::batch::{Part, Sample};
use super::record::{Field, Record};
use super::text::{self, Tokenizer};
use crate::objective::target_kind;
use crate::settings::{Columns, Loss, Pictures, Settings};

/// Models and datasets use these names for the same thing.
const TARGETS: [&str; 6] = ["label", "labels", "target", "targets", "y", "cls"];
const PICTURES: [&str; 8] =
    ["image", "image.bytes", "img", "img.bytes", "jpg", "jpeg", "png", "webp"];
/// The class that PyTorch's losses ignore.
const IGNORED: i64 = -100;

/// One tensor of a batch: an input, or the target.
struct Wanted {
    name: String,
    /// The columns that it may come from, best first.
    columns: Vec<String>,
    /// Whether it is instead a row with a number from each of `columns`.
    is_row: bool,
    kind: Kind,
    /// One sample's, with `None` for a length that may vary. The target's isn't known.
    shape: Option<Vec<Option<usize>>>,
    is_target: bool,
    /// Predictions don't depend on it, so it isn't read for them.
    is_optional: bool,
}

pub struct Converter {
    wanted: Vec<Wanted>,
    classes: Vec<String>,
    pad_token_id: Option<u32>,
    tokenizer: Option<Tokenizer>,
    /// It is `None` unless one input has the shape of a batch of colour pictures.
    transform: Option<Transform>,
    /// It comes with the place of the input that it mixes.
    mixup: Option<(Mixup, usize)>,
}

/// The columns that may hold the classes or targets.
pub fn target_columns(settings: &Settings) -> Vec<String> {
    let of_input = || {
        TARGETS.iter().find_map(|name| match settings.columns.get(*name)? {
            Columns::One(column) => Some(column),
            Columns::Row(_) => None,
        })
    };
    settings
        .target
        .as_ref()
        .or_else(of_input)
        .map_or_else(|| TARGETS.map(String::from).into(), |column| vec![column.clone()])
}

impl Converter {
    pub fn new(inputs: &[Input], settings: &Settings, stage: Stage) -> Result<Self> {
        for name in settings.columns.keys() {
            let names: Vec<_> = inputs.iter().map(Input::name).collect();
            let is_known = inputs.iter().any(|input| input.names().any(|own| own == name));
            ensure!(is_known, "columns has {name}, and the model's inputs are {names:?}");
        }
        let is_picture = |input: &&Input| {
            input.kind() == Kind::Float && matches!(input.example_shape()[..], [_, 3, _, _])
        };
        let picture = inputs.iter().find(is_picture);
        let mut wanted = Vec::new();
        for input in inputs {
            ensure!(
                !input.shape().is_empty(),
                "the input {} has no axis for the samples of a batch",
                input.name()
            );
            // With a stock loss the model needs no target, so its `y` is a feature like any other.
            let is_target =
                settings.loss.is_none() && input.names().any(|name| TARGETS.contains(&name));
            let mut columns: Vec<_> = input.names().map(String::from).collect();
            let chosen = input.names().find_map(|name| settings.columns.get(name));
            if let Some(chosen) = chosen {
                columns = match chosen {
                    Columns::One(column) => vec![column.clone()],
                    Columns::Row(all) => all.clone(),
                };
            } else if is_target {
                columns.retain(|_| settings.target.is_none());
                columns.extend(target_columns(settings));
            } else if picture.is_some_and(|picture| picture.name() == input.name()) {
                columns.extend(PICTURES.map(String::from));
            }
            let shape = Some(input.shape()[1..].to_vec());
            wanted.push(Wanted {
                name: input.name().into(),
                columns,
                is_row: matches!(chosen, Some(Columns::Row(_))),
                kind: input.kind(),
                shape,
                is_target,
                is_optional: stage == Stage::Predict && input.feeds_only_scalars(),
            });
        }
        if let Some(kind) = target_kind(settings)?.filter(|_| stage != Stage::Predict) {
            let of_model = wanted.iter().find(|own| own.is_target && settings.target.is_none());
            let (columns, is_row) = of_model
                .map_or((target_columns(settings), false), |own| (own.columns.clone(), own.is_row));
            wanted.push(Wanted {
                name: "the target".into(),
                columns,
                is_row,
                kind,
                shape: None,
                is_target: true,
                is_optional: false,
            });
        }
        ensure!(!wanted.is_empty(), "the model has no input");
        let tokens =
            wanted.iter().find(|own| own.columns.iter().any(|column| column == text::COLUMNS[0]));
        let fixed_length = tokens.and_then(|own| *own.shape.as_ref()?.first()?);
        let tokenizer = Tokenizer::open(&settings.text, fixed_length)?;
        Ok(Self {
            wanted,
            classes: settings.classes.clone(),
            pad_token_id: settings.text.pad_token_id.or_else(|| tokenizer.as_ref()?.pad_token_id),
            tokenizer,
            mixup: mixup(settings, inputs.iter().position(|input| is_picture(&input)))?
                .filter(|_| stage == Stage::Fit),
            transform: picture
                .map(|input| transform(&settings.pictures, &input.example_shape(), stage))
                .transpose()?,
        })
    }

    pub fn transform(&self) -> Result<Transform> {
        self.transform.ok_or_else(|| {
            Error::invalid(
                "the data has pictures, and the model no input of [batch, 3, height, width]",
            )
        })
    }

    pub fn convert(&self, record: &dyn Record, rng: &mut Rng) -> Result<Sample> {
        let parts = self.parts(record, rng).map_err(|error| match record.place() {
            Some(place) => error.context(place),
            None => error,
        })?;
        Ok(Sample { parts, mixup: self.mixup.map(|(mixup, place)| (mixup, place, rng.clone())) })
    }

    fn parts(&self, record: &dyn Record, rng: &mut Rng) -> Result<Vec<Part>> {
        let own_columns = record.columns();
        let tokens =
            self.tokenizer.as_ref().map(|tokenizer| tokenizer.encode(record)).transpose()?;
        let read =
            |column: &str| match (&tokens, text::COLUMNS.iter().position(|own| *own == column)) {
                (Some(tokens), Some(place)) => Some(Ok(tokens[place].clone())),
                _ => own_columns.iter().any(|own| own == column).then(|| record.field(column)),
            };
        let mut parts = Vec::new();
        for wanted in &self.wanted {
            if let (true, Some(shape)) = (wanted.is_optional, &wanted.shape) {
                parts.push(self.part(wanted, zeros(shape, parts.first()), rng)?);
                continue;
            }
            if wanted.is_row {
                let number = |column: &String| {
                    let field = read(column)
                        .ok_or_else(|| Error::invalid(format!("it isn't among {own_columns:?}")));
                    let number = field.flatten().and_then(|field| self.number(field));
                    number.map_err(|error| error.context(format!("the column {column}")))
                };
                let row: Array1<f32> = wanted.columns.iter().map(number).collect::<Result<_>>()?;
                parts.push(self.part(wanted, Field::Floats(row.into_dyn()), rng)?);
                continue;
            }
            let found = wanted.columns.iter().find_map(|column| Some((column, read(column)?)));
            let (column, field) = found.ok_or_else(|| wanted.missing(&own_columns))?;
            let part = field.and_then(|field| self.part(wanted, field, rng));
            parts.push(part.map_err(|error| error.context(format!("the column {column}")))?);
        }
        Ok(parts)
    }

    fn number(&self, field: Field) -> Result<f32> {
        match field {
            Field::Text(text) => self.number(self.parse(text.trim(), false)?),
            Field::Floats(values) if values.ndim() == 0 => Ok(values.sum()),
            Field::Ints(values) if values.ndim() == 0 => Ok(values.sum() as f32),
            _ => Err(Error::invalid("it must hold one number")),
        }
    }

    fn part(&self, wanted: &Wanted, field: Field, rng: &mut Rng) -> Result<Part> {
        let field = match field {
            Field::Text(text) => {
                self.parse(text.trim(), wanted.is_target && wanted.kind == Kind::Int)?
            }
            Field::Bytes(file) => Field::Floats(self.transform()?.apply(&file, rng)?.into_dyn()),
            array => array,
        };
        match &field {
            Field::Floats(values) => wanted.check(values.shape())?,
            // A tokenizer's lists are padded to a length that is fixed.
            Field::Ints(values) if self.tokenizer.is_none() => wanted.check(values.shape())?,
            _ => {}
        }
        let integers = match (field, wanted.kind) {
            (Field::Floats(values), Kind::Float) => {
                return Ok(Part::Floats(wanted.with_its_axes(values)));
            }
            (Field::Ints(values), Kind::Float) => {
                return Ok(Part::Floats(wanted.with_its_axes(values.mapv(|own| own as f32))));
            }
            (Field::Ints(values), _) => values,
            (Field::Floats(values), _) => {
                let is_exact = |value: &&f32| {
                    value.fract() == 0.0 && value.abs() <= (1 << f32::MANTISSA_DIGITS) as f32
                };
                let other = values.iter().find(|value| !is_exact(value));
                ensure!(
                    other.is_none(),
                    "it has {}, and {} takes {}",
                    other.unwrap_or(&0.0),
                    wanted.name,
                    wanted.kind
                );
                values.mapv(|own| own as i64)
            }
            _ => return Err(Error::invalid(format!("{} takes numbers", wanted.name))),
        };
        let is_boolean = wanted.kind == Kind::Bool;
        ensure!(
            !is_boolean || integers.iter().all(|own| matches!(own, 0 | 1)),
            "{} takes only 0 and 1",
            wanted.name
        );
        let padding = match wanted.columns.iter().any(|column| column == text::COLUMNS[0]) {
            _ if wanted.is_target && !is_boolean => Some(IGNORED),
            true => self.pad_token_id.map(i64::from),
            false => Some(0),
        };
        let least_len = wanted
            .shape
            .as_ref()
            .and_then(|shape| *shape.first()?)
            .filter(|_| self.tokenizer.is_some());
        Ok(Part::Ints {
            values: wanted.with_its_axes(integers),
            padding,
            least_len: least_len.unwrap_or(0),
            is_boolean,
        })
    }

    /// A cell holds a class's name, a number, or a list of numbers in JSON.
    fn parse(&self, text: &str, is_class: bool) -> Result<Field> {
        let start: String = text.chars().take(60).collect();
        if is_class && !self.classes.is_empty() {
            let class = self.classes.iter().position(|class| class == text);
            let class = class.ok_or_else(|| {
                Error::invalid(format!("{start:?} isn't among the classes {:?}", self.classes))
            })?;
            return Ok(Field::Ints(arr0(class as i64).into_dyn()));
        }
        if let Ok(number) = text.parse::<i64>() {
            return Ok(Field::Ints(arr0(number).into_dyn()));
        }
        if let Some(number) = text.parse::<f32>().ok().filter(|number| number.is_finite()) {
            return Ok(Field::Floats(arr0(number).into_dyn()));
        }
        let remedy = match is_class {
            true => "If the classes have names, all must have one",
            false => "Fill in a value that is missing. For text, set text.tokenizer",
        };
        let value =
            serde_json::from_str(text).ok().filter(|value: &serde_json::Value| !value.is_string());
        Field::from_json(
            &value.ok_or_else(|| Error::invalid(format!("{start:?} isn't a number. {remedy}")))?,
        )
    }
}

impl Wanted {
    fn missing(&self, columns: &[String]) -> Error {
        let remedy = match &self.shape {
            None => "--set target=COLUMN".into(),
            _ if text::COLUMNS.contains(&&self.name[..]) => {
                "--set text.tokenizer=FOLDER, to make it from text".into()
            }
            _ => format!("--set columns.{}=COLUMN, or a list of columns", self.name),
        };
        Error::invalid(format!(
            "no column matches {}: the data has {columns:?}, and no {:?}. Use {remedy}",
            self.name, self.columns[0]
        ))
    }

    fn check(&self, shape: &[usize]) -> Result<()> {
        let Some(own) = &self.shape else { return Ok(()) };
        let fits = own.len() == shape.len()
            && own.iter().zip(shape).all(|(own, len)| own.is_none_or(|own| own == *len));
        let lens = || {
            Vec::from_iter(own.iter().map(|len| len.map_or("any".into(), |len| len.to_string())))
                .join(", ")
        };
        ensure!(
            fits || (shape.is_empty() && own[..] == [Some(1)]),
            "it has the shape {shape:?}, and a sample of {} has [{}]",
            self.name,
            lens()
        );
        Ok(())
    }

    /// A column of single numbers also serves an input of `[batch, 1]`.
    fn with_its_axes<T>(&self, values: ArrayD<T>) -> ArrayD<T> {
        match self.shape.as_deref() {
            Some([Some(1)]) if values.ndim() == 0 => values.insert_axis(Axis(0)),
            _ => values,
        }
    }
}

/// Stands in for labels. A length that may vary is that of the first input, as with a label for each token.
fn zeros(shape: &[Option<usize>], first: Option<&Part>) -> Field {
    let like = match first {
        Some(Part::Floats(values)) => values.shape(),
        Some(Part::Ints { values, .. }) => values.shape(),
        None => &[],
    };
    let lens =
        shape.iter().enumerate().map(|(axis, len)| len.or(like.get(axis).copied()).unwrap_or(1));
    Field::Ints(ArrayD::zeros(Vec::from_iter(lens)))
}

fn mixup(settings: &Settings, picture: Option<usize>) -> Result<Option<(Mixup, usize)>> {
    let Pictures { mixup_alpha, cutmix_alpha, .. } = settings.pictures;
    if mixup_alpha == 0.0 && cutmix_alpha == 0.0 {
        return Ok(None);
    }
    ensure!(
        matches!(settings.loss, Some(Loss::CrossEntropy | Loss::BinaryCrossEntropyWithLogits)),
        "mixup and CutMix mix the classes too, so they need loss=cross_entropy or binary_cross_entropy_with_logits"
    );
    let place = picture.ok_or_else(|| {
        Error::invalid("mixup and CutMix need an input of [batch, 3, height, width]")
    })?;
    Ok(Some((Mixup::new(mixup_alpha, cutmix_alpha)?, place)))
}

/// Pictures get the size of the example that was exported.
fn transform(settings: &Pictures, example: &[usize], stage: Stage) -> Result<Transform> {
    let (height, width, is_training) = (example[2], example[3], stage == Stage::Fit);
    let crops = settings.random_crop || settings.crop_pct.is_some();
    ensure!(
        !crops || height == width,
        "a crop is square, and the model takes pictures of {height} × {width}"
    );
    let transform = match settings.crop_pct {
        _ if settings.random_crop && is_training => Transform::random_resized_crop(width),
        Some(share) => {
            ensure!(
                0.0 < share && share <= 1.0,
                "pictures.crop_pct must be above 0 and at most 1, not {share}"
            );
            Transform::center_crop((width as f64 / share) as usize, width)
        }
        None => Transform::resize(height, width),
    };
    let [mean, std] = [settings.mean, settings.std].map(|channels| channels.map(|own| own as f32));
    let transform = transform
        .rand_augment(if is_training { settings.rand_augment } else { 0 }, settings.magnitude);
    Ok(transform.bicubic(settings.bicubic).flip(settings.flip && is_training).normalize(mean, std))
}
