//! Turns a record's text into the columns that a Hugging Face tokenizer gives.

use std::path::Path;

use ndarray::Array1;
use nilas_trainer::core::ensure;
use nilas_trainer::core::files::read_text;
use nilas_trainer::prelude::{Error, Result};
use tokenizers::{EncodeOptions, Inputs, TruncationParams};

use super::record::{Field, Record};
use crate::settings::Text;

pub const COLUMNS: [&str; 3] = ["input_ids", "attention_mask", "token_type_ids"];

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    options: EncodeOptions,
    columns: Vec<String>,
    /// It is `None` if the tokenizer has no such token.
    pub pad_token_id: Option<u32>,
}

impl Tokenizer {
    /// `fixed_length` is the model's, if it was exported with one.
    pub fn open(settings: &Text, fixed_length: Option<usize>) -> Result<Option<Self>> {
        let Some(path) = &settings.tokenizer else { return Ok(None) };
        let path = if path.is_dir() { path.join("tokenizer.json") } else { path.clone() };
        let inner = tokenizers::from_str(&read_text(&path)?)
            .map_err(|cause| Error::reading(&path, cause))?;
        ensure!(
            (1..=2).contains(&settings.columns.len()),
            "text.columns must name one column, or two for a pair"
        );
        ensure!(
            settings.max_length >= 4,
            "text.max_length must be at least 4, to leave room for special tokens"
        );
        let max_length = settings.max_length.min(fixed_length.unwrap_or(usize::MAX));
        let options = EncodeOptions::default().without_padding();
        let mut truncation = TruncationParams::default();
        truncation.max_length = max_length;
        let options = options.with_truncation(truncation);
        let configured = configured_pad_token(&path.with_file_name("tokenizer_config.json"))?;
        let mut names = configured.as_deref().into_iter().chain(["[PAD]", "<pad>", "<|pad|>"]);
        let by_name = || names.find_map(|token| inner.token_to_id(token));
        let pad_token_id = inner.get_padding().map(|padding| padding.pad_id).or_else(by_name);
        Ok(Some(Self { inner, options, columns: settings.columns.clone(), pad_token_id }))
    }

    /// Gives the values of [`COLUMNS`].
    pub fn encode(&self, record: &dyn Record) -> Result<[Field; 3]> {
        let columns = record.columns();
        let text = |column: &String| {
            ensure!(
                columns.contains(column),
                "there is no column {column:?} of text among {columns:?}. Set text.columns"
            );
            match record
                .field(column)
                .map_err(|cause| cause.context(format!("the column {column}")))?
            {
                Field::Text(text) => Ok(text),
                _ => Err(Error::invalid(format!("the column {column} holds no text"))),
            }
        };
        let inputs: Inputs = match &self.columns[..] {
            [first, second] => (text(first)?, text(second)?).into(),
            _ => text(&self.columns[0])?.into(),
        };
        let encoding =
            self.inner.encode(inputs, &self.options).wait().map_err(Error::invalid)?.remove(0);
        ensure!(!encoding.is_empty(), "the text has no tokens");
        let ids = encoding.ids().iter().map(|&id| i64::from(id)).collect();
        let types = (0..encoding.len())
            .map(|place| encoding.type_ids().map_or(0, |types| types[place].into()));
        Ok([ids, Array1::ones(encoding.len()), types.collect()]
            .map(|values: Array1<i64>| Field::Ints(values.into_dyn())))
    }
}

/// transformers saves `tokenizer.pad_token` in this file, and not in `tokenizer.json`.
fn configured_pad_token(path: &Path) -> Result<Option<String>> {
    if !path.exists() {
        return Ok(None);
    }
    let config: serde_json::Value =
        serde_json::from_str(&read_text(path)?).map_err(|cause| Error::reading(path, cause))?;
    let token = &config["pad_token"];
    Ok(token.as_str().or(token["content"].as_str()).map(String::from))
}
