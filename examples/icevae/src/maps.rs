//! `reconstruction.png`: truth, reconstruction and error, as maps.

use std::convert::Infallible;

use burn::module::Module;
use colorous::Gradient;
use embedded_graphics::mono_font::{MonoTextStyle, ascii::FONT_9X15};
use embedded_graphics::pixelcolor::Rgb888;
use embedded_graphics::prelude::*;
use embedded_graphics::text::{Alignment, Text};
use ndarray::{Array2, Array3, ArrayView2, Axis, s};
use nilas_models::{Clips, IceVae, IceVaeTask};
use nilas_trainer::core::{AnyTensor, Callback, Context, Error, Image, Result, files};

use nilas_trainer::precision::autocast;

const DATES: usize = 3;
const MAP_HEIGHT: usize = 336;
const MAX_MAP_WIDTH: usize = 600;
const MARGIN: usize = 24;
const BAR_HEIGHT: usize = 12;
const LAND: [u8; 3] = [150, 143, 128];
const MAX_ERROR: f32 = 0.5;

/// A column of maps, with its colour bar.
struct Scale {
    title: &'static str,
    gradient: Gradient,
    /// The values at the gradient's two ends.
    ends: [f32; 2],
}

const SCALES: [Scale; 3] = [
    Scale { title: "Truth", gradient: colorous::BLUES, ends: [1.0, 0.0] },
    Scale { title: "Reconstruction", gradient: colorous::BLUES, ends: [1.0, 0.0] },
    Scale { title: "Error", gradient: colorous::RED_BLUE, ends: [MAX_ERROR, -MAX_ERROR] },
];

impl Scale {
    fn colour(&self, value: f32) -> [u8; 3] {
        let place = (value - self.ends[0]) / (self.ends[1] - self.ends[0]);
        self.gradient.eval_continuous(place.clamp(0.0, 1.0).into()).into_array()
    }
}

/// After each epoch, draws these clips for the loggers and as `reconstruction.png`.
pub struct Maps(pub Clips);

impl Callback<IceVaeTask> for Maps {
    fn on_train_epoch_end(&mut self, context: &mut Context, task: &mut IceVaeTask) -> Result<()> {
        if context.rank() == 0 {
            let image = autocast(context.compute_dtype(), || draw(&task.model, &self.0))?;
            files::write(&context.log_dir().join("reconstruction.png"), image.png())?;
            context.log_image("reconstruction", image);
        }
        Ok(())
    }
}

/// The first channel of the middle day of a few clips.
fn draw(model: &IceVae, clips: &Clips) -> Result<Image> {
    let (model, series, count) = (model.valid(), clips.series(), clips.starts().len());
    let (device, [rows, columns]) = (model.devices().remove(0), series.size());
    let map = [MAP_HEIGHT, (MAP_HEIGHT * columns / rows).clamp(150, MAX_MAP_WIDTH)];
    let (shown, pitch) = (DATES.min(count), map.map(|side| side + MARGIN));
    let corner =
        |row: usize, column: usize| [2 * MARGIN + row * pitch[0], MARGIN + column * pitch[1]];
    let [bars_top, width] = corner(shown, SCALES.len());
    let mut canvas = Canvas(Array2::from_elem([bars_top + 2 * MARGIN, width], [255; 3]));

    for row in 0..shown {
        let index = row * count / shown + count / shown / 2;
        let recon = model.reconstruct(clips.tensor(index, &device)?)?;
        let days = recon.dims()[2];
        let recon = AnyTensor::from(recon.narrow(1, 0, 1)).into_vec()?;
        let recon = Array3::from_shape_vec([days, rows, columns], recon).map_err(Error::failed)?;
        let (place, recon) =
            (clips.starts()[index] + days / 2, recon.index_axis(Axis(0), days / 2));
        let day = series.day(place)?;
        let (truth, valid) = (day.values.index_axis(Axis(0), 0), day.valid.index_axis(Axis(0), 0));
        let error = &recon - &truth;
        for (column, cells) in [truth, recon, error.view()].into_iter().enumerate() {
            canvas.map(corner(row, column), map, cells, valid, &SCALES[column]);
        }
        let mean = error.abs().mean().unwrap_or(0.0);
        let caption = format!("{}, mean absolute error {mean:.4}", series.dates()[place]);
        canvas.text(&caption, [corner(row, 0)[0] - 6, MARGIN], Alignment::Left);
    }
    for (column, scale) in SCALES.iter().enumerate() {
        let left = corner(0, column)[1];
        canvas.text(scale.title, [MARGIN - 4, left + map[1] / 2], Alignment::Center);
        canvas.colour_bar([bars_top - MARGIN / 2, left], map[1], scale);
    }
    let legend = "Ice concentration, as a fraction. Grey is land or no data.";
    canvas.text(legend, [bars_top + 2 * MARGIN - 8, width / 2], Alignment::Center);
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

    fn map(
        &mut self,
        corner: [usize; 2],
        size: [usize; 2],
        cells: ArrayView2<f32>,
        valid: ArrayView2<bool>,
        scale: &Scale,
    ) {
        self.paint(corner, size, |pixel| {
            let cell = [0, 1].map(|axis| pixel[axis] * cells.shape()[axis] / size[axis]);
            if valid[cell] { scale.colour(cells[cell]) } else { LAND }
        });
    }

    fn colour_bar(&mut self, corner @ [top, left]: [usize; 2], width: usize, scale: &Scale) {
        let [high, low] = scale.ends;
        let value = |column: usize| low + (high - low) * column as f32 / (width - 1) as f32;
        self.paint(corner, [BAR_HEIGHT, width], |[_, column]| scale.colour(value(column)));
        let baseline = top + BAR_HEIGHT + 15;
        self.text(&low.to_string(), [baseline, left], Alignment::Left);
        self.text(&high.to_string(), [baseline, left + width], Alignment::Right);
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
