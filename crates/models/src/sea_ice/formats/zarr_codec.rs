//! Decompression of Zarr's chunks that stops at the size that a chunk should have.
//!
//! The gzip, zlib and zstd codecs of `zarrs` allocate whatever a chunk claims, so a damaged one
//! could abort the process. Blosc's format can't claim more than 2 GiB, and needs no stand-in.

use std::any::Any;
use std::borrow::Cow;
use std::io::Read;
use std::sync::{Arc, Once};

use serde_json::Value;
use zarrs::array::codec::api::{
    CodecRuntimePluginV2, CodecRuntimePluginV3, PartialDecoderCapability, PartialEncoderCapability,
    register_codec_v2, register_codec_v3,
};
use zarrs::array::{
    ArrayBytesRaw, BytesRepresentation, BytesToBytesCodecTraits, Codec, CodecError,
    CodecMetadataOptions, CodecOptions, CodecTraits, RecommendedConcurrency,
};
use zarrs::metadata::Configuration;
use zarrs::plugin::{ExtensionName, ZarrVersion};

/// The largest chunk, or shard, once it is decompressed.
pub const MAX_CHUNK_BYTES: u64 = 1 << 30;

#[derive(Clone, Copy, Debug)]
enum Limited {
    Gzip,
    Zlib,
    Zstd,
}

/// Each codec has a name of its own, so that a program's other uses of `zarrs` aren't affected.
const CODECS: [(&str, Limited); 3] =
    [("nilas.gzip", Limited::Gzip), ("nilas.zlib", Limited::Zlib), ("nilas.zstd", Limited::Zstd)];

/// Makes an array's metadata name the limited codecs in place of the usual ones.
pub fn limit_decompression(metadata: &mut Value) {
    static REGISTERED: Once = Once::new();
    REGISTERED.call_once(|| {
        for (own, codec) in CODECS {
            let is_own = move |name: &str| name == own;
            let create = move || Ok(Codec::BytesToBytes(Arc::new(codec)));
            register_codec_v2(CodecRuntimePluginV2::new(is_own, move |_| create()));
            register_codec_v3(CodecRuntimePluginV3::new(is_own, move |_| create()));
        }
    });
    for key in ["codecs", "compressor", "filters"] {
        metadata.get_mut(key).into_iter().for_each(rename_codecs);
    }
}

/// It descends, since a shard's configuration lists the codecs of the chunks inside it.
fn rename_codecs(codecs: &mut Value) {
    match codecs {
        Value::Array(items) => items.iter_mut().for_each(rename_codecs),
        Value::Object(fields) => {
            // Blosc names its inner compressor there.
            let others = fields.iter_mut().filter(|(key, _)| *key != "cname");
            others.for_each(|(_, value)| rename_codecs(value));
        }
        Value::String(name) => {
            let own = format!("nilas.{}", name.trim_start_matches("numcodecs."));
            if CODECS.iter().any(|(known, _)| *known == own) {
                *name = own;
            }
        }
        _ => {}
    }
}

impl ExtensionName for Limited {
    fn name(&self, _: ZarrVersion) -> Option<Cow<'static, str>> {
        Some(CODECS[*self as usize].0.into())
    }
}

impl CodecTraits for Limited {
    fn as_any(&self) -> &dyn Any {
        self
    }

    fn configuration(&self, _: ZarrVersion, _: &CodecMetadataOptions) -> Option<Configuration> {
        Some(Configuration::default())
    }

    fn partial_decoder_capability(&self) -> PartialDecoderCapability {
        PartialDecoderCapability { partial_read: false, partial_decode: false }
    }

    fn partial_encoder_capability(&self) -> PartialEncoderCapability {
        PartialEncoderCapability { partial_encode: false }
    }
}

impl BytesToBytesCodecTraits for Limited {
    fn into_dyn(self: Arc<Self>) -> Arc<dyn BytesToBytesCodecTraits> {
        self
    }

    fn recommended_concurrency(
        &self,
        _: &BytesRepresentation,
    ) -> Result<RecommendedConcurrency, CodecError> {
        Ok(RecommendedConcurrency::new_maximum(1))
    }

    fn encoded_representation(&self, _: &BytesRepresentation) -> BytesRepresentation {
        BytesRepresentation::UnboundedSize
    }

    fn encode<'a>(
        &self,
        _: ArrayBytesRaw<'a>,
        _: &CodecOptions,
    ) -> Result<ArrayBytesRaw<'a>, CodecError> {
        Err("this codec only decompresses".into())
    }

    fn decode<'a>(
        &self,
        encoded: ArrayBytesRaw<'a>,
        decoded: &BytesRepresentation,
        _: &CodecOptions,
    ) -> Result<ArrayBytesRaw<'a>, CodecError> {
        let decoder: Box<dyn Read> = match self {
            Self::Gzip => Box::new(flate2::read::GzDecoder::new(&*encoded)),
            Self::Zlib => Box::new(flate2::read::ZlibDecoder::new(&*encoded)),
            Self::Zstd => Box::new(zstd::Decoder::new(&*encoded)?),
        };
        let limit = decoded.size().unwrap_or(MAX_CHUNK_BYTES).min(MAX_CHUNK_BYTES);
        let mut bytes = Vec::new();
        decoder.take(limit + 1).read_to_end(&mut bytes)?;
        if bytes.len() as u64 > limit {
            return Err("it holds more than a chunk".into());
        }
        Ok(bytes.into())
    }
}
