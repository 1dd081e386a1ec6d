use crate::{Error, Result, ensure};

/// A picture for the loggers.
///
/// ```
/// let ramp = nilas_core::Image::grey(2, &[0.0, 0.3, 0.6, 1.0])?;
/// assert_eq!(ramp.size(), (2, 2));
/// # Ok::<(), nilas_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Image {
    size: (u32, u32),
    png: Vec<u8>,
}

impl Image {
    /// From red, green and blue for each pixel, in rows of `width` from the top.
    pub fn rgb(width: usize, pixels: &[[u8; 3]]) -> Result<Self> {
        let count = pixels.len();
        ensure!(
            count > 0 && count.is_multiple_of(width) && count <= i32::MAX as usize,
            "{count} pixels don't make a picture that is {width} wide"
        );
        let size = (width as u32, (count / width) as u32);
        let mut png = Vec::new();
        let mut encoder = png::Encoder::new(&mut png, size.0, size.1);
        encoder.set_color(png::ColorType::Rgb);
        let mut writer = encoder.write_header().map_err(Error::failed)?;
        writer
            .write_image_data(pixels.as_flattened())
            .and_then(|()| writer.finish())
            .map_err(Error::failed)?;
        Ok(Self { size, png })
    }

    /// From values between 0, which is black, and 1, which is white.
    pub fn grey(width: usize, values: &[f32]) -> Result<Self> {
        let pixels: Vec<_> =
            values.iter().map(|value| [(value * 255.0).round() as u8; 3]).collect();
        Self::rgb(width, &pixels)
    }

    /// Its width and height.
    pub fn size(&self) -> (u32, u32) {
        self.size
    }

    /// The bytes of a PNG file.
    pub fn png(&self) -> &[u8] {
        &self.png
    }
}
