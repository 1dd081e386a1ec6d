use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{SystemTime, UNIX_EPOCH};

use prost::Message;
use serde_json::Value;

use super::{Histogram, Image, LogDir, LogStart, Logger};
use crate::base::json::{as_plain_text, flatten};
use crate::files::atomic;
use crate::{Metrics, Result};

const PREFIX: &str = "events.out.tfevents.";
const NEXT_STEP: &str = "next_step";

/// Writes scalars, images and hyperparameters as an event file, for `tensorboard --logdir`.
#[derive(Clone, Debug)]
pub struct TensorBoardLogger {
    location: LogDir,
    path: Option<PathBuf>,
    /// The step after the latest that has scalars.
    next_step: u64,
}

impl TensorBoardLogger {
    /// Writes in this folder.
    pub fn new(location: impl Into<LogDir>) -> Self {
        Self { location: location.into(), path: None, next_step: 0 }
    }

    /// A record is its length and its bytes, each followed by a masked checksum.
    fn write(&self, event: proto::Event) -> Result<()> {
        let event = proto::Event { wall_time: now(), ..event }.encode_to_vec();
        let length = (event.len() as u64).to_le_bytes();
        let mut record = Vec::new();
        for part in [&length[..], &event] {
            record.extend(part);
            record.extend(
                crc32c::crc32c(part).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes(),
            );
        }
        self.path.iter().try_for_each(|path| atomic::append(path, &record))
    }

    /// The event files in its folder, by name.
    fn files(&self) -> BTreeMap<String, PathBuf> {
        let entries =
            self.path.iter().flat_map(|path| path.parent()?.read_dir().ok()).flatten().flatten();
        let named =
            entries.map(|entry| (entry.file_name().to_string_lossy().into_owned(), entry.path()));
        named.filter(|(name, _)| name.starts_with(PREFIX)).collect()
    }

    fn summarize(&self, step: u64, values: Vec<proto::Value>) -> Result<()> {
        let summary = Some(proto::Summary { values });
        self.write(proto::Event { step: step as i64, summary, ..Default::default() })
    }
}

fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0.0, |since| since.as_secs_f64())
}

fn session_start(hyperparameters: &Value) -> proto::Value {
    let setting = |(name, value): (String, &Value)| {
        let number = value.as_f64();
        let flag = value.as_bool();
        let text = (number.is_none() && flag.is_none()).then(|| as_plain_text(value));
        (name, proto::Setting { number, text, flag })
    };
    let settings: BTreeMap<_, _> = flatten(hyperparameters).into_iter().map(setting).collect();
    let start = Some(proto::SessionStart { settings, start_time: now() });
    let plugin =
        proto::Plugin { name: "hparams".into(), content: proto::Hparams { start }.encode_to_vec() };
    proto::Value {
        tag: "_hparams_/session_start_info".into(),
        metadata: Some(proto::Metadata { plugin: Some(plugin) }),
        ..Default::default()
    }
}

impl Logger for TensorBoardLogger {
    fn location(&self) -> Option<&LogDir> {
        Some(&self.location)
    }

    fn open(&mut self, start: &LogStart) -> Result<()> {
        if self.path.is_some() {
            return Ok(());
        }
        // TensorBoard reads a folder's files in the order of their names.
        let name = format!("{PREFIX}{:.6}.{}", now(), std::process::id());
        self.path = Some(start.folder.join(name));
        self.write(proto::Event {
            file_version: Some("brain.Event:2".into()),
            ..Default::default()
        })?;
        self.summarize(0, vec![session_start(start.hyperparameters)])
    }

    fn log(&mut self, epoch: u64, step: u64, metrics: &Metrics) -> Result<()> {
        self.next_step = self.next_step.max(step + 1);
        let row = metrics.iter().map(|(name, value)| (name.as_str(), *value));
        let scalar = |(tag, value): (&str, f64)| proto::Value {
            tag: tag.into(),
            number: Some(value as f32),
            ..Default::default()
        };
        self.summarize(step, row.chain([("epoch", epoch as f64)]).map(scalar).collect())
    }

    fn name(&self) -> &'static str {
        "tensorboard"
    }

    /// Each file's length, and the next step.
    fn mark(&mut self) -> Result<Value> {
        self.files()
            .into_iter()
            .map(|(name, path)| Ok((name, atomic::synced_len(&path)?)))
            .chain([Ok((NEXT_STEP.into(), self.next_step))])
            .collect()
    }

    fn rewind(&mut self, mark: Value) -> Result<()> {
        for (name, path) in
            self.files().into_iter().filter(|(_, path)| Some(path) != self.path.as_ref())
        {
            match mark[&name].as_u64() {
                Some(len) => atomic::shorten(&path, len)?,
                None => atomic::remove(&path),
            }
        }
        // The first release's marks have no step.
        let Some(step) = mark[NEXT_STEP].as_u64().filter(|step| *step > 0) else { return Ok(()) };
        self.next_step = step;
        // A TensorBoard that is running has read what was just cut. It drops that at the start of a
        // session, unless that is the first that it sees.
        (0..2).try_for_each(|_| {
            let session_log = Some(proto::SessionLog { status: proto::SESSION_START });
            self.write(proto::Event { step: step as i64, session_log, ..Default::default() })
        })
    }

    fn log_image(&mut self, step: u64, name: &str, image: &Image) -> Result<()> {
        let (width, height) = image.size();
        let image =
            Some(proto::Image { height, width, channels: 3, encoded: image.png().to_vec() });
        self.summarize(step, vec![proto::Value { tag: name.into(), image, ..Default::default() }])
    }

    fn log_text(&mut self, step: u64, name: &str, text: &str) -> Result<()> {
        const STRING_TYPE: i32 = 7;
        // TensorBoard reads Markdown, and shows an indented block as it is.
        let block = format!("    {}", text.replace('\r', "").replace('\n', "\n    "));
        let plugin = proto::Plugin { name: "text".into(), content: Vec::new() };
        let value = proto::Value {
            tag: format!("{name}/text_summary"),
            tensor: Some(proto::Tensor { dtype: STRING_TYPE, strings: vec![block] }),
            metadata: Some(proto::Metadata { plugin: Some(plugin) }),
            ..Default::default()
        };
        self.summarize(step, vec![value])
    }

    fn log_histogram(&mut self, step: u64, name: &str, histogram: &Histogram) -> Result<()> {
        let Histogram { edges, counts, sum, sum_of_squares } = histogram;
        let histogram = Some(proto::Histogram {
            min: edges.first().copied().unwrap_or_default(),
            max: edges.last().copied().unwrap_or_default(),
            count: counts.iter().sum::<u64>() as f64,
            sum: *sum,
            sum_of_squares: *sum_of_squares,
            upper_edges: edges.iter().skip(1).copied().collect(),
            counts: counts.iter().map(|&count| count as f64).collect(),
        });
        self.summarize(
            step,
            vec![proto::Value { tag: name.into(), histogram, ..Default::default() }],
        )
    }
}

/// The fields that we write of TensorBoard's `event.proto`, `summary.proto` and `plugin_data.proto`.
mod proto {
    use std::collections::BTreeMap;

    use prost::Message;

    #[derive(Message)]
    pub struct Event {
        #[prost(double, tag = "1")]
        pub wall_time: f64,
        #[prost(int64, tag = "2")]
        pub step: i64,
        #[prost(string, optional, tag = "3")]
        pub file_version: Option<String>,
        #[prost(message, optional, tag = "5")]
        pub summary: Option<Summary>,
        #[prost(message, optional, tag = "7")]
        pub session_log: Option<SessionLog>,
    }

    pub const SESSION_START: i32 = 1;

    #[derive(Message)]
    pub struct SessionLog {
        #[prost(int32, tag = "1")]
        pub status: i32,
    }

    #[derive(Message)]
    pub struct Summary {
        #[prost(message, repeated, tag = "1")]
        pub values: Vec<Value>,
    }

    #[derive(Message)]
    pub struct Value {
        #[prost(string, tag = "1")]
        pub tag: String,
        #[prost(float, optional, tag = "2")]
        pub number: Option<f32>,
        #[prost(message, optional, tag = "4")]
        pub image: Option<Image>,
        #[prost(message, optional, tag = "5")]
        pub histogram: Option<Histogram>,
        #[prost(message, optional, tag = "8")]
        pub tensor: Option<Tensor>,
        #[prost(message, optional, tag = "9")]
        pub metadata: Option<Metadata>,
    }

    #[derive(Message)]
    pub struct Histogram {
        #[prost(double, tag = "1")]
        pub min: f64,
        #[prost(double, tag = "2")]
        pub max: f64,
        #[prost(double, tag = "3")]
        pub count: f64,
        #[prost(double, tag = "4")]
        pub sum: f64,
        #[prost(double, tag = "5")]
        pub sum_of_squares: f64,
        #[prost(double, repeated, tag = "6")]
        pub upper_edges: Vec<f64>,
        #[prost(double, repeated, tag = "7")]
        pub counts: Vec<f64>,
    }

    #[derive(Message)]
    pub struct Tensor {
        #[prost(int32, tag = "1")]
        pub dtype: i32,
        #[prost(string, repeated, tag = "8")]
        pub strings: Vec<String>,
    }

    #[derive(Message)]
    pub struct Image {
        #[prost(uint32, tag = "1")]
        pub height: u32,
        #[prost(uint32, tag = "2")]
        pub width: u32,
        #[prost(uint32, tag = "3")]
        pub channels: u32,
        #[prost(bytes = "vec", tag = "4")]
        pub encoded: Vec<u8>,
    }

    #[derive(Message)]
    pub struct Metadata {
        #[prost(message, optional, tag = "1")]
        pub plugin: Option<Plugin>,
    }

    #[derive(Message)]
    pub struct Plugin {
        #[prost(string, tag = "1")]
        pub name: String,
        #[prost(bytes = "vec", tag = "2")]
        pub content: Vec<u8>,
    }

    #[derive(Message)]
    pub struct Hparams {
        #[prost(message, optional, tag = "3")]
        pub start: Option<SessionStart>,
    }

    #[derive(Message)]
    pub struct SessionStart {
        #[prost(btree_map = "string, message", tag = "1")]
        pub settings: BTreeMap<String, Setting>,
        #[prost(double, tag = "5")]
        pub start_time: f64,
    }

    /// `google.protobuf.Value`.
    #[derive(Message, PartialEq)]
    pub struct Setting {
        #[prost(double, optional, tag = "2")]
        pub number: Option<f64>,
        #[prost(string, optional, tag = "3")]
        pub text: Option<String>,
        #[prost(bool, optional, tag = "4")]
        pub flag: Option<bool>,
    }
}
