//! From the bytes of a picture's file to upright RGB pixels.

use std::io::Cursor;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, RgbImage};
use nilas_core::{Error, Result, ensure};
use zune_core::colorspace::ColorSpace;
use zune_core::options::DecoderOptions;
use zune_jpeg::JpegDecoder;

pub(crate) const MAX_PIXELS: u64 = 1 << 27;

const FORMATS: &str = "JPEG, PNG, WebP, BMP, TIFF, GIF or PNM";

/// The format is found from the bytes, whatever the file is called.
pub(crate) fn decode(bytes: &[u8]) -> Result<RgbImage> {
    let (mut picture, orientation) = match image::guess_format(bytes) {
        Ok(ImageFormat::Jpeg) => jpeg(bytes)?,
        Ok(format) if format.reading_enabled() => other_format(bytes, format)?,
        Ok(other) => return Err(Error::invalid(format!("it is {other:?}, not {FORMATS}"))),
        Err(_) => return Err(Error::invalid(format!("it is no {FORMATS}"))),
    };
    picture.apply_orientation(orientation);
    Ok(picture.into_rgb8())
}

fn check_size(width: u32, height: u32) -> Result<()> {
    ensure!(
        (1..=MAX_PIXELS).contains(&(u64::from(width) * u64::from(height))),
        "it has {width} × {height} pixels, and a picture may have from 1 to {MAX_PIXELS}"
    );
    Ok(())
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    Error::invalid(format!("the picture is damaged: {}", cause.to_string().trim()))
}

/// `image` would fill the rest of a file that was cut short with grey.
fn jpeg(bytes: &[u8]) -> Result<(DynamicImage, Orientation)> {
    let options = DecoderOptions::default()
        .set_max_width(usize::MAX)
        .set_max_height(usize::MAX)
        .jpeg_set_out_colorspace(ColorSpace::RGB);
    // Cameras leave stray bytes between headers, so only the pixels are held to the standard.
    let mut decoder = JpegDecoder::new_with_options(
        zune_core::bytestream::ZCursor::new(bytes),
        options.set_strict_mode(false),
    );
    decoder.decode_headers().map_err(damaged)?;
    let (width, height) = decoder.dimensions().unwrap_or_default();
    let (width, height) = (width as u32, height as u32);
    check_size(width, height)?;
    let orientation = decoder.exif().and_then(|exif| Orientation::from_exif_chunk(exif));
    decoder.set_options(options.set_strict_mode(true));
    let picture = RgbImage::from_raw(width, height, decoder.decode().map_err(damaged)?);
    let picture = picture.ok_or_else(|| damaged("its colours can't be made RGB"))?;
    Ok((picture.into(), orientation.unwrap_or(Orientation::NoTransforms)))
}

fn other_format(bytes: &[u8], format: ImageFormat) -> Result<(DynamicImage, Orientation)> {
    let reader = ImageReader::with_format(Cursor::new(bytes), format);
    let mut decoder = reader.into_decoder().map_err(damaged)?;
    let (width, height) = decoder.dimensions();
    check_size(width, height)?;
    let orientation = decoder.orientation().map_err(damaged)?;
    Ok((DynamicImage::from_decoder(decoder).map_err(damaged)?, orientation))
}
