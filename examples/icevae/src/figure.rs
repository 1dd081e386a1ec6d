//! A table of maps, with a colour bar under each column.

use std::convert::Infallible;

use colorous::Gradient;
use embedded_graphics::mono_font::{MonoTextStyle, iso_8859_1::FONT_9X15};
use embedded_graphics::pixelcolor::Rgb888;
use embedded_graphics::prelude::*;
use embedded_graphics::text::{Alignment, Text};
use ndarray::{Array2, ArrayView2, Zip, s};
use nilas_models::Variable;
use nilas_trainer::core::{Image, Result};

const MAP_HEIGHT: usize = 336;
const MAP_WIDTHS: [usize; 2] = [220, 600];
const MARGIN: usize = 24;
const BAR_HEIGHT: usize = 12;
const LETTER_WIDTH: usize = 9;
const LAND: [u8; 3] = [150, 143, 128];

/// A column of maps.
pub struct Scale {
    pub title: String,
    pub units: &'static str,
    pub gradient: Gradient,
    /// The values at the gradient's two ends.
    pub ends: [f32; 2],
}

/// A map for each column, in which NaN is land.
pub struct Row {
    pub caption: String,
    pub maps: Vec<Array2<f32>>,
}

impl Scale {
    /// For a variable in its own units, which lie in `range` unless it is concentration.
    pub fn of(title: &str, variable: &Variable, range: [f32; 2]) -> Self {
        let (units, gradient, ends) = match variable.full_cover {
            Some(_) => ("concentration, 0 to 1", colorous::BLUES, [1.0, 0.0]),
            None => ("the file's units", colorous::VIRIDIS, range),
        };
        Self { title: title.into(), units, gradient, ends }
    }

    /// Truth, reconstruction, and the second less the first.
    pub fn comparison(variable: &Variable) -> [Self; 3] {
        let range = [0.0, 1.0].map(|end| variable.unscale(end));
        let most = (range[1] - range[0]) / 2.0;
        let [truth, recon, error] =
            ["Truth", "Reconstruction", "Error"].map(|title| Self::of(title, variable, range));
        let units = if variable.full_cover.is_some() { "concentration" } else { error.units };
        [truth, recon, Self { gradient: colorous::RED_BLUE, ends: [most, -most], units, ..error }]
    }

    fn colour(&self, value: f32) -> [u8; 3] {
        let place = (value - self.ends[0]) / (self.ends[1] - self.ends[0]);
        // A scale without width gives 0 / 0.
        let place = if place.is_nan() { 0.0 } else { place };
        match value.is_nan() {
            true => LAND,
            false => self.gradient.eval_continuous(place.into()).into_array(),
        }
    }
}

impl Row {
    /// For [`Scale::comparison`].
    pub fn comparison(caption: String, truth: Array2<f32>, recon: Array2<f32>) -> Self {
        Self { caption, maps: vec![truth.clone(), recon.clone(), recon - truth] }
    }
}

/// From what the model sees to a variable's own units, with NaN where a cell isn't valid.
pub fn unscaled(
    variable: &Variable,
    values: ArrayView2<f32>,
    valid: ArrayView2<bool>,
) -> Array2<f32> {
    Zip::from(values)
        .and(valid)
        .map_collect(|&value, &valid| if valid { variable.unscale(value) } else { f32::NAN })
}

/// At most four digits.
pub fn short(value: f64) -> String {
    let rounded: f64 = format!("{value:.3e}").parse().unwrap_or(value);
    if rounded == 0.0 || (1e-4..1e7).contains(&rounded.abs()) {
        format!("{rounded}")
    } else {
        format!("{rounded:e}")
    }
}

pub fn draw(scales: &[Scale], rows: &[Row]) -> Result<Image> {
    let (height, width) = rows.first().and_then(|row| row.maps.first()).map_or((1, 1), Array2::dim);
    let map = [MAP_HEIGHT, (MAP_HEIGHT * width / height).clamp(MAP_WIDTHS[0], MAP_WIDTHS[1])];
    let pitch = map.map(|side| side + MARGIN);
    let corner =
        |row: usize, column: usize| [2 * MARGIN + row * pitch[0], MARGIN + column * pitch[1]];
    let [bottom, width] = corner(rows.len(), scales.len());
    let mut canvas = Canvas(Array2::from_elem([bottom + 3 * MARGIN, width], [255; 3]));
    for (number, row) in rows.iter().enumerate() {
        canvas.text(&row.caption, [corner(number, 0)[0] - 6, MARGIN], Alignment::Left);
        for (column, (cells, scale)) in row.maps.iter().zip(scales).enumerate() {
            let cell = |pixel: [usize; 2]| {
                cells[[0, 1].map(|axis| pixel[axis] * cells.shape()[axis] / map[axis])]
            };
            canvas.paint(corner(number, column), map, |pixel| scale.colour(cell(pixel)));
        }
    }
    for (column, scale) in scales.iter().enumerate() {
        let left = corner(0, column)[1];
        let title = String::from_iter(scale.title.chars().take(pitch[1] / LETTER_WIDTH - 1));
        canvas.text(&title, [MARGIN - 4, left + map[1] / 2], Alignment::Center);
        canvas.colour_bar([bottom - MARGIN / 2, left], map[1], scale);
    }
    canvas.text(
        "Grey is land or no data.",
        [bottom + 3 * MARGIN - 12, width / 2],
        Alignment::Center,
    );
    Image::rgb(width, &canvas.0.into_raw_vec_and_offset().0)
}

/// Positions are row, then column.
struct Canvas(Array2<[u8; 3]>);

impl Canvas {
    fn paint(
        &mut self,
        [top, left]: [usize; 2],
        size: [usize; 2],
        colour: impl Fn([usize; 2]) -> [u8; 3],
    ) {
        let mut area = self.0.slice_mut(s![top..top + size[0], left..left + size[1]]);
        area.indexed_iter_mut().for_each(|(place, pixel)| *pixel = colour(place.into()));
    }

    fn colour_bar(&mut self, corner @ [top, left]: [usize; 2], width: usize, scale: &Scale) {
        let low = scale.ends[0].min(scale.ends[1]);
        let high = scale.ends[0].max(scale.ends[1]);
        let value = |column: usize| low + (high - low) * column as f32 / (width - 1) as f32;
        self.paint(corner, [BAR_HEIGHT, width], |[_, column]| scale.colour(value(column)));
        let baseline = top + BAR_HEIGHT + 15;
        self.text(&short(low.into()), [baseline, left], Alignment::Left);
        self.text(&short(high.into()), [baseline, left + width], Alignment::Right);
        self.text(scale.units, [baseline + 17, left + width / 2], Alignment::Center);
    }

    fn text(&mut self, text: &str, [baseline, column]: [usize; 2], alignment: Alignment) {
        let style = MonoTextStyle::new(&FONT_9X15, Rgb888::BLACK);
        let anchor = Point::new(column as i32, baseline as i32);
        let Ok(_) = Text::with_alignment(text, anchor, style, alignment).draw(self);
    }
}

impl OriginDimensions for Canvas {
    fn size(&self) -> Size {
        Size::new(self.0.ncols() as u32, self.0.nrows() as u32)
    }
}

impl DrawTarget for Canvas {
    type Color = Rgb888;
    type Error = Infallible;

    fn draw_iter<I>(&mut self, pixels: I) -> std::result::Result<(), Infallible>
    where
        I: IntoIterator<Item = Pixel<Rgb888>>,
    {
        for Pixel(point, colour) in pixels {
            if let Some(pixel) = self.0.get_mut([point.y as usize, point.x as usize]) {
                *pixel = [colour.r(), colour.g(), colour.b()];
            }
        }
        Ok(())
    }
}
